"""Runs an agent against a real library in which one private name has been renamed.

Usage: python renamed_library.py PACKAGE PRIVATE_NAME AGENT

The name is replaced in the package's source as it is imported, as a new release might do. The script then
records and replays the agent, and prints what happened as JSON.
"""

import json
import re
import sys
from importlib.machinery import SourceFileLoader


def rename_on_import(package, private_name):
    """Install the import hook, and return the list to which it adds each module that it changes."""
    pattern = re.compile(rf"(?<!\w)(?<!from \.){private_name}\b")  # httpx has a module called `_content`.
    get_code, changed = SourceFileLoader.get_code, []

    def get_changed_code(loader, module):
        if module.partition(".")[0] == package:
            source, count = pattern.subn(private_name.replace("_", "_new_", 1), loader.get_source(module))
            if count:
                changed.append(module)
                return compile(source, loader.path, "exec", dont_inherit=True)
        return get_code(loader, module)

    SourceFileLoader.get_code = get_changed_code
    return changed


def secret():
    import pydantic

    return pydantic.SecretStr("swordfish")


def url():
    import pydantic

    return pydantic.AnyUrl("https://example.test/a")


def model():
    import pydantic

    class Order(pydantic.BaseModel):
        _note: str = pydantic.PrivateAttr("fragile")

    return Order()


def attrs_instance():
    import attrs

    return attrs.make_class("Box", ["size"], frozen=True, cache_hash=True)(3)


def httpx_request():
    import httpx

    return httpx.Request("POST", "https://example.test/", content=b"order 7")


def httpx_response():
    import httpx

    return httpx.Response(200, content=b"order 7", request=httpx_request())


def requests_error():
    import io

    import requests

    response = requests.Response()
    response.status_code, response.raw = 500, io.BytesIO(b"order 7")
    return requests.HTTPError(response.text, response=response)


def returning(value):
    def tool():
        if isinstance(value, Exception):
            raise value
        return value

    return tool, tool


def taking(value):
    def tool(argument):
        return "done"

    return tool, lambda: tool(value)


def langchain_tool():
    from langchain_core.tools import BaseTool

    class Refund(BaseTool):
        name: str = "refund"
        description: str = "Refunds an order."

    def body(self):
        return "refunded"

    methods = {"__module__": __name__, **dict.fromkeys(BaseTool.__abstractmethods__, body)}
    tool = type("Implemented", (Refund,), methods)()
    return tool, lambda: tool.invoke({})


AGENTS = {
    "returns a secret": lambda: returning(secret()),
    "returns a URL": lambda: returning(url()),
    "returns a model": lambda: returning(model()),
    "returns an attrs instance": lambda: returning(attrs_instance()),
    "returns an httpx response": lambda: returning(httpx_response()),
    "passes an httpx request": lambda: taking(httpx_request()),
    "raises a requests error": lambda: returning(requests_error()),
    "uses a LangChain tool": langchain_tool,
}


def main(package, private_name, agent_name):
    changed = rename_on_import(package, private_name)
    import harness

    tool, call_tool = AGENTS[agent_name]()

    def agent():
        try:
            return repr(call_tool())
        except Exception:  # The run must fail even though the agent hides the error.
            return "caught"

    outcome = {"changed": changed}
    try:
        for stage, options in (("record", {"record": "all"}), ("replay", {})):
            with harness.Replay("c.jsonl", reads=[tool], **options) as replay:
                outcome[stage] = replay.run(agent).output
    except (harness.HarnessError, harness.CheckFailed) as error:
        outcome |= {"failed": stage, "message": str(error)}
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
