"""The model calls tools until it answers without one."""

from dataclasses import dataclass

from relax_core import Episode, Limits, Status
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.conversation import Conversation
from relax_rollout.agents.toolbox import Result, Toolbox


@dataclass(frozen=True)
class ToolAgent:
    toolbox: Toolbox
    chat: ChatFormat
    limits: Limits

    async def play(self, episode: Episode) -> None:
        conversation = Conversation(self.chat, episode)
        messages = list(conversation.prompt_messages)
        while True:
            reply = await conversation.reply(messages, episode.prompt.tools)
            calls = reply.message.get("tool_calls", ())
            if reply.status is Status.TRUNCATED or not (calls or reply.parse_error):
                return
            if episode.exhausted:  # No turn is left to read the results, so the tools are not called.
                episode.truncated = True
                return
            messages.append(reply.message)
            if reply.parse_error:
                messages.append({"role": "tool", "content": Result.error(reply.parse_error).content})
            for call in calls:
                result = await self.toolbox.call(call["function"], images=self.chat.reads_images)
                episode.counts["tool_errors"] += bool(result.blame)
                name = call["function"]["name"]
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result.content})

    async def close(self) -> None:
        await self.toolbox.close()
