import dspy

MODELS = [
    dspy.LM("openai/chat"),
    dspy.LM("openai/responses", model_type="responses"),
    dspy.LM("anthropic/messages"),
    dspy.LM("anthropic/chat"),
]
triage = dspy.Predict("ticket -> team")


def run(text):
    [answer] = {triage(ticket=text, lm=model).team for model in MODELS}
    return answer
