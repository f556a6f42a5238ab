"""An agent on the official OpenAI client. It knows nothing of training, and answers the question on its input.

Train it with: --agent-command "python examples/openai_agent.py"
"""

import json
import sys

from openai import OpenAI

CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Add whole numbers.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "A sum, such as 12 + 30."}},
            "required": ["expression"],
        },
    },
}


def calculator(arguments: str) -> str:
    try:
        return str(sum(int(term) for term in json.loads(arguments)["expression"].split("+")))
    except (ValueError, KeyError, AttributeError):
        return "Error: give a sum of whole numbers."


def answer(question: str) -> str:
    client = OpenAI()
    messages = [{"role": "user", "content": question}]
    while True:
        with client.chat.completions.stream(model="policy", messages=messages, tools=[CALCULATOR]) as stream:
            stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": calculator(call.function.arguments)})


if __name__ == "__main__":
    print(answer(sys.stdin.read()))
