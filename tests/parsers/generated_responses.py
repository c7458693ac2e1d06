"""Bodies for /v1/responses, with every kind of item and tool in every order, and some mistakes."""

TEXTS = ("", "Hi", ' é "a"\n', "\N{GRINNING FACE} 100%", "x-anthropic-billing-header: a\nb")
NAMES = ("look", "hear", "eye__look", "tool_search")
SCHEMAS = ({}, None, {"type": "object", "properties": {"b": {"enum": [1.5]}, "a": {}}})
STATUSES = ("completed", "completed", "incomplete", "in_progress", None)


class Bodies:
    def __init__(self, dice):
        self.dice, self.one_of = dice, dice.choice

    def some(self, share=0.4, **fields):
        return {name: value for name, value in fields.items() if self.dice.random() < share}

    def several(self, make, most=3):
        return [make() for _ in range(self.dice.randint(0, most))]

    def text(self):
        return self.dice.choices(TEXTS, (2, 9, 9, 5, 0.3))[0]

    def parts(self, kind):
        return self.several(lambda: {"type": kind, "text": self.text()})

    def input_part(self):
        if self.dice.random() < 0.9:
            return {"type": "input_text", "text": self.text()}
        image = {"type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "low"}
        return image | self.some(uuid="u")

    def content(self):
        return self.one_of([self.text(), self.several(self.input_part)])

    def item(self):
        one_of, some, text = self.one_of, self.some, self.text
        labels = some(id="i1", status=one_of(STATUSES))
        call = {"call_id": one_of(["c1", "c2"]), "name": one_of(NAMES[:3])} | some(0.2, id="fc")
        call |= some(0.2, namespace="eye")
        role = one_of(["user", "user", "system", "developer"])
        said = one_of([text(), self.parts("output_text"), self.parts("input_text")])
        thought = some(
            0.7, content=self.parts("reasoning_text"), summary=self.parts("summary_text")
        )
        arguments = one_of(['{"b": 1, "a": "é"}', "", "{"])
        heard = {"call_id": "c1", "output": self.content()}
        secret = {"type": "encrypted_content", "encrypted_content": text()}
        told = self.several(lambda: one_of([secret, self.input_part()]))
        common = [
            {"role": role, "content": self.content()} | some(type="message") | labels,
            {"role": "assistant", "content": said}
            | some(type="message", phase="commentary")
            | labels,
            {"type": "reasoning"} | thought | labels | some(encrypted_content=None),
            {"type": "function_call", "arguments": arguments} | call | some(status="completed"),
            {"type": "function_call_output"} | heard,
        ]
        rare = [
            {"type": "custom_tool_call", "input": text()} | call,
            {"type": "custom_tool_call_output"} | heard,
            {"type": "additional_tools", "role": "developer", "tools": self.several(self.tool)},
            {"type": "agent_message", "content": told},
            {
                "type": "tool_search_call",
                "call_id": "c3",
                "arguments": one_of([{"q": "é"}, "a", {}]),
            },
            {"type": "tool_search_output", "call_id": "c3", "tools": self.several(self.tool, 1)},
            {"role": "user", "content": text()} | some(name="ann", task="t", extra=1),
        ]
        return one_of(common if self.dice.random() < 0.8 else rare)

    def member(self):
        one_of, some = self.one_of, self.some
        tool = {"name": self.dice.choices(NAMES, (9, 9, 1, 1))[0]}
        tool |= some(
            0.5, description=one_of([self.text(), None]), defer_loading=one_of([True, False])
        )
        if self.dice.random() < 0.7:
            given = some(0.7, parameters=one_of(SCHEMAS), strict=one_of([True, False, None]))
            return tool | {"type": "function"} | given
        grammar = {"type": "grammar", "syntax": "lark", "definition": "start: {x}"}
        return tool | {"type": "custom"} | some(format=one_of([grammar, {"type": "text"}]))

    def tool(self):
        one_of = self.one_of
        space = {"type": "namespace", "name": one_of(["eye", "ear"]), "description": "d"}
        search = {"type": "tool_search", "execution": one_of(["client", "server"])}
        search |= self.some(description="Finds.", parameters=one_of(SCHEMAS))
        others = [space | {"tools": self.several(self.member, 2)}, search, {"type": "web_search"}]
        return self.member() if self.dice.random() < 0.5 else one_of(others)

    def body(self):
        one_of, some = self.one_of, self.some
        named = {"type": one_of(["function", "custom"]), "name": one_of(NAMES)}
        schema = {"type": "json_schema", "name": "n", "schema": SCHEMAS[2]} | some(strict=True)
        given = one_of([schema, {"type": "json_object"}, {"type": "text"}])
        items = [self.item() for _ in range(self.dice.randint(1, 7))]
        body = {"model": "m", "input": items if self.dice.random() < 0.95 else self.text()}
        body |= some(0.6, instructions=self.text(), tools=self.several(self.tool))
        return body | some(
            0.15,
            tool_choice=one_of(["auto", "none", "required", named]),
            parallel_tool_calls=one_of([True, False, None]),
            reasoning=some(0.8, effort=one_of(["none", "low", "high"]), summary="auto"),
            text=some(0.8, format=given, verbosity="low"),
            truncation=one_of(["auto", "disabled"]),
            chat_template_kwargs={"enable_thinking": one_of([True, False, None])},
            **{
                "max_output_tokens": 9,
                "min_tokens": 2,
                "temperature": 0.5,
                "top_p": 0.9,
                "seed": 3,
            },
            **{"stop": "a", "presence_penalty": 1, "logit_bias": {"5": 1}, "store": False},
            **{"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}},
        )
