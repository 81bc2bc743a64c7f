"""Typed calls between the processes of a crash scenario."""

import threading
from abc import ABC, abstractmethod
from multiprocessing import Pipe

import pytest

from harness.runner.crash import rpc
from harness.taps.inside.scope import RunEnded


class CalculatorApi(ABC):
    @abstractmethod
    def divide(self, dividend, divisor): ...


class Calculator(CalculatorApi):
    def divide(self, dividend, divisor):
        return dividend / divisor

    def undeclared(self):
        return "reached"


@pytest.fixture
def client():
    local, remote = Pipe()
    server = threading.Thread(target=rpc.serve, args=(remote, CalculatorApi, Calculator()))
    server.start()
    with local:
        yield rpc.Client(local)
    server.join()


def test_a_call_returns_the_result_or_raises_the_error(client):
    with pytest.raises(ZeroDivisionError):
        client.call(CalculatorApi.divide, 1, 0)
    assert client.call(CalculatorApi.divide, 6, divisor=3) == 2


def test_only_the_methods_of_the_api_can_be_called(client):
    with pytest.raises(KeyError, match="undeclared"):
        client.call(Calculator.undeclared)


def test_the_run_ends_when_the_other_process_has_gone():
    local, remote = Pipe()
    remote.close()
    with local, pytest.raises(RunEnded):
        rpc.Client(local).call(CalculatorApi.divide, 1, 1)
