import logging
import warnings

# Importing transformers imports torchao, whose notices would bury a command's one message.
logging.getLogger("torch.utils._pytree").addFilter(
    lambda record: "register_constant() on Enum" not in record.getMessage()
)
warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, ".*torchao")
