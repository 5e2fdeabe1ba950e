"""S3 on loopback, by moto, with a record of what was downloaded."""

import threading
import uuid
from pathlib import Path

import boto3
from botocore.config import Config
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class ObjectStore:
    """A process reaches it with `env` set. One that has used another store must first call
    `s3fs.S3FileSystem.clear_instance_cache()`."""

    def __init__(self):
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"  # Moto's servers share their buckets.
        self.downloads = []  # The key of each GET of an object.
        self.before_download = lambda key: None  # May return a WSGI app to answer in moto's place.
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._app, True, request_handler=_Quiet)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True)
        self._thread.start()
        url = f"http://127.0.0.1:{self._server.port}"
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_SESSION_TOKEN": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        session = boto3.Session("testing", "testing", region_name="us-east-1")
        self._client = session.client("s3", endpoint_url=url, config=Config(proxies={}))
        self._client.create_bucket(Bucket=self.bucket)

    def put(self, key, content):
        self._client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def upload(self, folder, prefix):
        """Returns the folder's address."""
        for path in filter(Path.is_file, sorted(Path(folder).rglob("*"))):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{self.bucket}/{prefix}"

    def close(self):
        self._client.close()
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _app(self, environ, start_response):
        key, app = environ["PATH_INFO"].lstrip("/").partition("/")[2], None
        if key and environ["REQUEST_METHOD"] == "GET":
            self.downloads.append(key)
            app = self.before_download(key)
        return (app or self._moto)(environ, start_response)
