from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def look_up(key: str) -> str:
    """Finds a record."""
    return f"found {key}"


def agent(model):
    bound = model.bind_tools([look_up])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([look_up]))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return graph.compile()


AGENTS = [
    agent(model)
    for streaming in (False, True)
    for model in (
        ChatOpenAI(model="chat", streaming=streaming),
        ChatOpenAI(model="responses", streaming=streaming, use_responses_api=True),
        ChatOpenAI(model="messages", streaming=streaming, use_responses_api=True),
        ChatAnthropic(model="messages", streaming=streaming),
        ChatAnthropic(model="chat", streaming=streaming),
    )
]


def run(text):
    [answer] = {str(each.invoke({"messages": [("user", text)]})["messages"][-1].text) for each in AGENTS}
    return answer
