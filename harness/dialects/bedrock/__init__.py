"""The dialects for Amazon Bedrock.

- `service` has what all Bedrock calls share: routes, errors and Bedrock's own token counts.
- `converse` is the Converse API, implemented by `history`, `reading` and `writing`.
- `invoke` is the Invoke API, which wraps each vendor's own format.
- `prompts` is Invoke for models that take a single prompt.
"""

from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.bedrock.converse import Converse, Nova
from harness.dialects.bedrock.invoke import GenericInvoke, Invoke, is_anthropic, is_chat
from harness.dialects.bedrock.prompts import FAMILIES, PromptInvoke
from harness.dialects.openai_chat import OpenAIChat

BEDROCK = (
    Converse(),
    Invoke(AnthropicMessages(), is_anthropic),
    Nova(),
    Invoke(OpenAIChat(), is_chat),
    *map(PromptInvoke, FAMILIES),
    GenericInvoke(),
)
