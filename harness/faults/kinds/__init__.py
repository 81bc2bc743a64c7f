"""The built-in faults, one in each module. `BUILT_IN` lists them in the order in which a sweep tries them."""

from harness.faults.kind import FaultKind
from harness.faults.kinds.bad_arguments import BadArguments
from harness.faults.kinds.crash import Crash
from harness.faults.kinds.cut_stream import CutStream
from harness.faults.kinds.delay import Delay
from harness.faults.kinds.denied import Denied
from harness.faults.kinds.disconnect import Disconnect
from harness.faults.kinds.expired import Expired
from harness.faults.kinds.forget import Forget
from harness.faults.kinds.hang import Hang
from harness.faults.kinds.loop import Loop
from harness.faults.kinds.lost_reply import LostReply
from harness.faults.kinds.malformed import Malformed
from harness.faults.kinds.redeliver import Redeliver
from harness.faults.kinds.refusal import Refusal
from harness.faults.kinds.server_dies import ServerDies
from harness.faults.kinds.status import Status
from harness.faults.kinds.stop import Stop
from harness.faults.kinds.stream_error import StreamError
from harness.faults.kinds.timeout import Timeout
from harness.faults.kinds.tool_error import ToolError
from harness.faults.kinds.truncated import Truncated
from harness.faults.kinds.unknown_tool import UnknownTool
from harness.faults.kinds.usage import InflatedUsage

BUILT_IN: tuple[FaultKind, ...] = (
    Timeout(),
    Delay(),
    Disconnect(),
    Status(),
    Expired(),
    Malformed(),
    CutStream(),
    StreamError(),
    Truncated(),
    BadArguments(),
    UnknownTool(),
    Refusal(),
    Loop(),
    InflatedUsage(),
    Forget(),
    ToolError(),
    Hang(),
    Denied(),
    LostReply(),
    ServerDies(),
    Stop(),
    Crash(),
    Redeliver(),
)
