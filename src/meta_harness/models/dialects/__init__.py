"""How requests and replies are written for each API. Standard library only, since exports carry it."""

from meta_harness.models.dialects.chat import ChatDialect
from meta_harness.models.dialects.messages import MessagesDialect

DIALECTS: dict[str, type[ChatDialect | MessagesDialect]] = {
    "openai": ChatDialect,
    "anthropic": MessagesDialect,
}
