"""One choice of one request: its tokens so far, and those not yet reported."""

from typing import Any

from gateway.lab.emulator.model import Model
from gateway.lab.emulator.params import Params
from gateway.lab.emulator.parsers import ChatParser, Detokenizer
from gateway.lab.emulator.setup import Habit, Setup
from gateway.lab.emulator.vocabulary import END_THINK, EOS, PIECES, decode


class Choice:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        limit: int,
        params: Params,
        is_chat: bool,
        setup: Setup,
    ) -> None:
        self.index, self.prompt = index, prompt
        self.output: list[int] = []
        self.finish_reason: str | None = None
        self.reported = self.reasoning_tokens = 0
        self.model = Model(prompt, params, is_chat, setup)
        self.model.noise += index
        self.detokenizer = Detokenizer(prompt, params.stops, params.include_stop_str_in_output)
        self._limit, self._params, self._is_chat = limit, params, is_chat
        tools = bool(params.tools) and params.tool_choice != "none"
        self._parser = ChatParser(self.model.thinking, self.model.in_mid_answer, setup, tools)
        self._needs_end = setup.habit is Habit.NEEDS_END_OF_REASONING
        self._logprobs: list[float] = []
        self._characters = 0
        # vLLM counts reasoning only after an opening tag that this request generated.
        self._counts_reasoning = not self.model.thinking

    def generate(self, count: int) -> None:
        for _ in range(count):
            if self.finish_reason:
                return
            thinking = self.model.thinking
            token = self.model.next_token()
            self.reasoning_tokens += thinking and token != END_THINK and self._counts_reasoning
            self.output.append(token)
            self._logprobs.append(self.model.logprob)
            self.detokenizer.add(token, may_stop=len(self.output) > self._params.min_tokens)
            if self.detokenizer.stop or token == EOS:
                self.finish_reason = "stop"
            elif len(self.output) >= self._limit:
                self.finish_reason = "length"

    def report(self) -> dict[str, Any]:
        """What is new since the last report, as a streamed choice."""
        params, ids = self._params, self.output[self.reported :]
        shows_logprobs = params.wants_logprobs and params.include_reasoning
        logprobs = self._report_logprobs(ids) if shows_logprobs else None
        first, self.reported = not self.reported, len(self.output)
        text = self.detokenizer.take(bool(self.finish_reason))
        self._characters += len(text)
        shown = ids if params.return_token_ids and params.include_reasoning else None
        ending = {"finish_reason": self.finish_reason, "stop_reason": self.detokenizer.stop}
        if not self._is_chat:
            text = decode(self.prompt) + text if params.echo and first else text
            prompt = self.prompt if first and params.return_token_ids else None
            tail = {"prompt_token_ids": prompt, "token_ids": shown, "weight_versions": None}
            return {"index": self.index, "text": text, "logprobs": logprobs, **ending, **tail}
        delta = self._parser.feed(text, bool(self.finish_reason))
        if self._needs_end and self.model.thinking and not params.stream:
            delta = {"content": text}
        if not params.include_reasoning:
            delta.pop("reasoning", None)
        choice = {"index": self.index, "delta": delta, "logprobs": logprobs}
        if not self.finish_reason:
            return choice | {"finish_reason": None, "token_ids": shown}
        if self._parser.called and self.finish_reason == "stop":
            ending["finish_reason"] = "tool_calls"
        return choice | ending | {"token_ids": shown, "weight_versions": None}

    def _report_logprobs(self, ids: list[int]) -> dict[str, Any]:
        tokens, values = [decode([i]) for i in ids], self._logprobs[self.reported :]
        if self._is_chat:
            entries = zip(tokens, values, ids, strict=True)
            return {
                "content": [
                    {"token": token, "logprob": value, "bytes": list(PIECES[i]), "top_logprobs": []}
                    for token, value, i in entries
                ]
            }
        offsets = [self._characters + sum(map(len, tokens[:n])) for n in range(len(tokens))]
        top = [{token: value} for token, value in zip(tokens, values, strict=True)]
        return {
            "text_offset": offsets,
            "token_logprobs": values,
            "tokens": tokens,
            "top_logprobs": top,
        }
