"""The names under which transformers and PEFT save models, tokenizers and adapters."""

MODEL_CONFIG_FILE = "config.json"
MODEL_WEIGHTS_FILE, MODEL_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

# Only these names are ever opened: a trainer's folder holds other .bin and .pt files.
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = "adapter_model.safetensors", "adapter_model.bin"  # The first wins, as in PEFT.
NEW_EMBEDDINGS_FILES = "new_embeddings.safetensors", "new_embeddings.bin"
WEIGHTS_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth"

VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
SETTINGS_FILES = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATE_FILE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"  # A folder of named ones, such as tool_use.jinja.
TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", *SETTINGS_FILES, TEMPLATE_FILE)
