"""Counts a message's tokens for an engine that cannot."""

from gateway.api.as_chats import AsChats
from gateway.apis import MESSAGES
from gateway.apis.body import Body
from gateway.apis.messages.api import COUNT_TOKENS
from gateway.apis.messages.to_chat import Habits
from gateway.backends.calling import call_each
from gateway.errors import no_backend
from gateway.live.catalog import ServedModel
from gateway.prompts.text import prompt_text
from gateway.prompts.threads import off_the_loop


class MessagesRoute(AsChats[Habits]):
    async def count(self, body: Body, model: ServedModel, cache: str) -> int | None:
        """`None` if the model's backends can count a message themselves."""
        if model.dialect.has_seams and not model.hides_engines:
            return None
        if (finding := await self._finding(model)) is None:
            raise no_backend()
        if COUNT_TOKENS in finding.routes:
            return None
        message = Body(MESSAGES, body.fields)
        message.set("max_tokens", 2**30)
        chat, _ = await self._for_another_engine(message, model)
        text = await off_the_loop(lambda: prompt_text(chat), chat.size)
        # To render media, the backend would fetch it.
        can_ask = model.dialect.replays and not text.media_parts
        for name in model.fleet.least_loaded(model.name)[:1] if can_ask else ():
            asking = model.dialect.prompt_ids(model.name, chat.get)
            if ids := await call_each(self._cluster.servers[name].client, asking):
                return len(ids)
        return (await model.counter.count(chat, text, cache)).tokens
