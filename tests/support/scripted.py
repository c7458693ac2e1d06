"""Makes the emulator write given answers, token by token, so that legs and cuts stay real."""

import asyncio
import json

from gateway.lab.emulator.model import Model
from gateway.lab.emulator.vocabulary import ASSISTANT, EOS, decode, encode


def tool_call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """`answer_to` takes a conversation's text, and gives its answer, or `None` for the usual."""

    def __init__(self, stack, monkeypatch, answer_to):
        self._stack, self._answer_to = stack, answer_to
        # For each leg: the conversation, and the part of the answer that it was given.
        self.legs = []
        self._last_words = None
        self._halted = asyncio.get_running_loop().create_future()
        monkeypatch.setattr("gateway.lab.emulator.choice.Model", self._model)

    async def kill_after(self, words):
        """Kills the first backend that writes these, before it can write more."""
        self._last_words = words
        await (await self._halted).kill()

    def wrote(self, model):
        if self._last_words and self._last_words in model.text and not self._halted.done():
            for backend in self._stack.backends:
                if any(c.model is model for call in backend.core.calls for c in call.sequences):
                    backend.core._step = lambda due=None: None
                    self._halted.set_result(backend)

    def _model(self, prompt, params, is_chat, setup):
        if is_chat and ASSISTANT in prompt and not (params.allowed_token_ids or params.logit_bias):
            start = len(prompt) - prompt[::-1].index(ASSISTANT)
            conversation, given = decode(prompt[:start]), decode(prompt[start:])
            if answer := self._answer_to(conversation):
                self.legs.append((conversation, given))
                return _Reciting(self, answer, given, prompt, params, is_chat, setup)
        return Model(prompt, params, is_chat, setup)


class _Reciting(Model):
    def __init__(self, script, answer, given, *arguments):
        super().__init__(*arguments)
        self.text, self._wrote = given, script.wrote
        rest = answer.removeprefix(given) if answer.startswith(given) else " A wrong seam."
        self._rest = iter(encode(rest))

    def next_token(self):
        token = next(self._rest, EOS)
        self.text += decode([token])
        self._wrote(self)
        return token
