"""Amazon Bedrock: Converse, and Invoke with each maker's own format inside."""

from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.bedrock.converse import Converse, Nova
from harness.dialects.bedrock.invoke import Invoke, Other, is_anthropic, is_chat
from harness.dialects.bedrock.prompts import FAMILIES, Prompted
from harness.dialects.openai_chat import OpenAIChat

BEDROCK = (
    Converse(),
    Invoke(AnthropicMessages(), is_anthropic),
    Nova(),
    Invoke(OpenAIChat(), is_chat),
    *map(Prompted, FAMILIES),
    Other(),
)
