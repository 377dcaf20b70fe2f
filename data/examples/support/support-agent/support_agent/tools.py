"""What the model may look up. A file stands in for the shop's order system."""

import json
from pathlib import Path

ORDERS = json.loads((Path(__file__).parent / "data" / "orders.json").read_text(encoding="utf-8"))


def get_order(order_id: str) -> dict:
    """Whether an order has shipped."""
    return {"status": ORDERS[order_id]["status"]}


def get_tracking(order_id: str) -> dict:
    """Whether an order's parcel is late."""
    return {"days_late": ORDERS[order_id]["days_late"]}


FUNCTIONS = {function.__name__: function for function in (get_order, get_tracking)}
_PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": _PARAMETERS}}
    for name, tool in FUNCTIONS.items()
]


def run(name: str, arguments: str) -> str:
    """The tool's result as JSON. A mistake goes back to the model."""
    try:
        return json.dumps(FUNCTIONS[name](str(json.loads(arguments)["order_id"])))
    except (KeyError, TypeError, ValueError):
        return json.dumps({"error": "unknown tool or order"})
