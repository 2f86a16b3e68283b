"""The server's token, and how tokens and passwords are kept out of messages and files."""

import os
import re

TOKEN_VARIABLE = "PRAXIS_TOKEN"  # not a ROS parameter, which anyone on the graph could read
SHORTEST_HIDDEN = 8  # characters; a shorter token, which only loopback allows, may be a plain word
# Each match is what precedes a secret, as group 1, and then the secret.
SECRETS = re.compile(
    r"""
      ( \b(?:wss?|https?):/+ (?=\S{1,2000}@) ) \S+(?=@)     # a URL's user and password
    | ( : ) [^\s:/@]+(?=@)                                 # a password without a scheme
    | ( --(?:token|password)[ ] | (?:token|password):?= ) [^\s'"`]+    # an option or a query
    """,
    re.VERBOSE | re.IGNORECASE,
)


def without_secrets(text: str) -> str:
    """For a message that may quote what a user typed, or what another program answered."""
    if len(token := os.environ.get(TOKEN_VARIABLE, "").strip()) >= SHORTEST_HIDDEN:
        text = text.replace(token, "***")
    return SECRETS.sub(r"\1\2\3***", text)


def may_hold_secret(address: str) -> bool:
    return any(sign in address for sign in "@?#") or without_secrets(address) != address
