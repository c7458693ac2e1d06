"""A scripted model behind vLLM's own parsers. It runs in vLLM's Python, not in ours."""

from setups import TOOLS
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.parser import ParserManager

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Scripted:
    def __init__(self, setup):
        self.setup, self.tokenizer = setup, AutoTokenizer.from_pretrained(TOKENIZER)
        self.tokenizer.add_tokens(list(setup.markers))
        # Each new parser reads the vocabulary, which vLLM also keeps at hand.
        vocabulary = self.tokenizer.get_vocab()
        self.tokenizer.get_vocab = lambda: vocabulary
        self.parser = ParserManager.get_parser(setup.tool_parser, setup.reasoning_parser, True)
        self.scripts = [
            (self.prompt(str(number)), [*self.encode(text), self.tokenizer.eos_token_id])
            for number, (text, _) in enumerate(setup.answers())
        ]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, text):
        turns = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        return self.encode(turns) + self.encode(self.setup.opening)

    def length(self, number):
        return len(self.scripts[number][1])

    def after(self, ids):
        for prompt, answer in self.scripts:
            if (prompt + answer)[: len(ids)] == ids and len(ids) >= len(prompt):
                return (prompt + answer)[len(ids) :]
        return self.encode(" and so on") * 20

    def new_parser(self, request):
        kwargs = dict(self.setup.template_kwargs)
        return self.parser and self.parser(
            self.tokenizer, request.tools, chat_template_kwargs=kwargs
        )

    def has_ended_reasoning(self, body, ids):
        """Only then does a grammar apply."""
        parser = self.new_parser(ChatCompletionRequest(**body))
        return not self.setup.reasoning_parser or parser.is_reasoning_end(ids)

    def message(self, body, ids, tokens):
        """As an answer that is not streamed would have it. It has no tool calls."""
        request, text = ChatCompletionRequest(**body), self.tokenizer.decode(tokens)
        if not (parser := self.new_parser(request)):
            return {"content": text}
        parser.set_prompt_token_ids(ids)
        reasoning, content, _ = parser.parse(text, request, model_output_token_ids=tokens)
        return {"reasoning": reasoning, "content": content}

    def steps(self, body, ids, tokens, limit=None):
        """Yields each token's id, delta and finish reason, as vLLM's stream would have them."""
        request = ChatCompletionRequest(**body)
        parser = self.new_parser(request)
        processor = ChatStreamProcessor(
            request, parser, enable_auto_tools=True, parser_cls=self.parser
        )
        unsaid = []
        for count, token in enumerate(tokens[:limit], 1):
            ends = token == self.tokenizer.eos_token_id
            finish = "stop" if ends else "length" if count == limit else None
            unsaid += [] if ends else [token]
            text = self.tokenizer.decode(unsaid)
            text, unsaid = ("", unsaid) if text.endswith("\ufffd") else (text, [])
            delta, finish = processor.step(text, [token], finish, ids)
            yield token, delta.model_dump(exclude_unset=True) if delta else {}, finish

    def safe_cuts(self, number):
        """The counts of tokens after which a fresh parser gives just what the first one would."""
        prompt, answer = self.scripts[number]
        body = {"messages": []} | ({"tools": TOOLS} if self.setup.answers()[number][1] else {})
        whole = list(self.steps(body, prompt, answer))
        return [
            count
            for count in range(1, len(answer))
            if (whole[count - 1][1].get("content") or whole[count - 1][1].get("reasoning"))
            and not any(delta.get("tool_calls") for _, delta, _ in whole[:count])
            and summary(whole[count:])
            == summary(self.steps(body, prompt + answer[:count], answer[count:]))
        ]


def summary(steps):
    steps = list(steps)
    texts = ["".join(d.get(kind) or "" for _, d, _ in steps) for kind in ("reasoning", "content")]
    calls = [call["function"] for _, d, _ in steps for call in d.get("tool_calls") or ()]
    return (
        *texts,
        "".join((c.get("name") or "") + (c.get("arguments") or "") for c in calls),
        steps[-1][2],
    )
