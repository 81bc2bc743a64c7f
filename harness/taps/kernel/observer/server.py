"""The main loop of the observer's process."""

import errno
import json
import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress

from harness.taps.kernel import seccomp
from harness.taps.kernel.observer.recorder import Recorder


def serve(questions_fd: int, listeners_fd: int, supervisor_fd: int, search_path: Sequence[str]) -> None:
    """Answer paused calls until the run has ended and no observed process is left."""
    questions, inbox, supervisor = (
        socket.socket(fileno=descriptor) for descriptor in (questions_fd, listeners_fd, supervisor_fd)
    )
    for channel in (questions, inbox, supervisor):
        channel.setblocking(True)
    recorder: Recorder | None = Recorder(search_path)
    listeners: dict[int, bool] = {}
    """Whether each is guarded."""
    poller = select.poll()
    poller.register(questions, select.POLLIN)
    poller.register(inbox, select.POLLIN)
    questions.sendall(b"\n")
    while recorder or listeners:
        for descriptor, events in poller.poll():
            if descriptor == listeners_fd:
                is_guarded, received, _, _ = socket.recv_fds(inbox, 1, 1)
                if received:
                    listeners[received[0]] = bool(is_guarded[0])
                    poller.register(received[0], select.POLLIN)
                else:
                    recorder = None
                    poller.unregister(inbox)
            elif descriptor == questions_fd:
                if not (recorder and _answer_question(questions, recorder)):
                    poller.unregister(questions)
            elif not events & select.POLLIN:
                del listeners[descriptor]
                poller.unregister(descriptor)
                os.close(descriptor)
            elif call := seccomp.receive(descriptor):
                if recorder:
                    recorder.note(call)
                if listeners[descriptor] and call.is_for_guard:
                    _pass_on(call, supervisor)
                else:
                    call.proceed()
    os._exit(0)  # The supervisor is waiting for this.


def _answer_question(questions: socket.socket, recorder: Recorder) -> bool:
    """Send the log of the step that is asked for. Return False if the client has gone."""
    with suppress(OSError):
        if step := questions.recv(64):
            questions.sendall(json.dumps(recorder.report(int(step))).encode() + b"\n")
            return True
    return False


def _pass_on(call: seccomp.PausedCall, supervisor: socket.socket) -> None:
    try:
        socket.send_fds(supervisor, [json.dumps(call[1:]).encode()], [call.listener])
    except OSError:
        call.finish(errno.ENOSYS)  # This is what the kernel answers once a supervisor has gone.
