"""The config file's JSON Schema, for editors: python -m gateway.config.schema"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from gateway.config.settings import Settings


class _AsWritten(GenerateJsonSchema):
    """Describes what a user types, which differs from the parsed values."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def list_schema(self, schema: Any) -> dict[str, Any]:
        several = super().list_schema(schema)
        return {"anyOf": [several, several["items"]]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema(schema_generator=_AsWritten)
    backend = schema["$defs"]["BackendSettings"]
    schema["$defs"]["BackendSettings"] = {"anyOf": [{"type": "string"}, backend]}
    return schema | {"title": "taichi-gateway", "required": ["version"]}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
