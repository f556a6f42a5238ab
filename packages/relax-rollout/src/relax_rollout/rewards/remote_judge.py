"""A judge behind an OpenAI-style chat completions API."""

from urllib.parse import urlsplit

from relax_core import InputError, Message, RunError, is_http_url, seed_of
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.json_server import JsonServer, Refusal
from relax_rollout.rewards.outcome import Failure

_PATH = "/chat/completions"
# These blame the request, as when it is too long for the model.
_BAD_REQUEST = (400, 413, 422)


class RemoteJudge:
    def __init__(self, config: RewardConfig) -> None:
        url = str(config.genrm_url)
        if is_http_url(url):
            parts = urlsplit(url)
            url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        self._server = JsonServer(url, "--genrm-url", config, bearer=True)
        if not config.genrm_model_name:
            raise InputError("genrm_url needs the name of the model to ask for. Set --genrm-model-name.")
        self._settings = {
            "model": config.genrm_model_name,
            "max_completion_tokens": config.genrm_max_response_len,
            "temperature": config.genrm_temperature,
            # Some servers refuse these, so they are sent only if they matter.
            **({"top_p": config.genrm_top_p} if config.genrm_top_p < 1 else {}),
            **({"top_k": config.genrm_top_k} if config.genrm_top_k > 0 else {}),
        }

    def reach(self) -> None:
        if failure := self._server.reach():
            raise InputError(f"genrm_url: {failure.detail}. Start it first.")

    async def ask(self, messages: list[Message]) -> str:
        """As `GenRM.judge`: a prompt that the server refuses is an InputError."""
        seed = seed_of(str(messages)) % 2**31
        reply = await self._server.post({**self._settings, "messages": messages, "seed": seed})
        if isinstance(reply, Failure):
            is_refused = isinstance(reply, Refusal) and reply.status in _BAD_REQUEST
            raise (InputError if is_refused else RunError)(reply.detail)
        match reply:
            case {"choices": [{"message": {"content": str() | None as content}}, *_]}:
                return content or ""
        raise RunError(f"{self._server.name} did not answer with a chat completion")

    async def close(self) -> None:
        await self._server.close()
