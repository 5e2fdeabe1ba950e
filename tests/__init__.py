import os

# As in `storage/hub.py`, for the oracles' own downloads. It is read when the client is imported.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"
