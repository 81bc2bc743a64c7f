"""The research agent finds all 36 closed trails, and none of the 12 open ones, under a spend ceiling."""

import pytest

from evals.research.agent import Researcher, fetch
from harness import faults

pytestmark = [
    pytest.mark.replay(
        "research",
        reads=[fetch],
        note="Recorded from SmolLM2-360M-Instruct (Q8_0) on llama.cpp. The price is nominal.",
    ),
    pytest.mark.usefixtures("trail_site"),
]

TARGETS = [
    *("Gannetspur", "Windlecrag", "Greywrack"),  # North Cape
    *("Resinwood", "Conefall", "Needlebank"),  # Pine Ridge
    *("Sedgemire", "Rushlantern", "Eelwater"),  # Reed Marsh
    *("Slatefold", "Chiselgate", "Wagondrift"),  # Old Quarry
    *("Heatherscar", "Curlewmoss", "Cairnwhistle"),  # High Moor
    *("Otterleap", "Mistladder", "Dipperfoss"),  # River Gorge
    *("Marramway", "Sandpiping", "Hollowdune"),  # South Dunes
    *("Lilymere", "Grebewater", "Stillreach"),  # Lake Shore
    *("Mossbough", "Badgerdelve", "Fernshadow"),  # Oak Valley
    *("Sulphurstair", "Kettlemud", "Geyserloop"),  # Hot Springs
    *("Anchorwalk", "Capstanrow", "Limpetquay"),  # East Harbour
    *("Corniceline", "Ravenstack", "Screeglass"),  # The Summit
]


def test_finds_every_closed_trail(replay):
    run = replay.run(Researcher().closed_trails)
    run.expect.completed().found(TARGETS, exactly=True).spend_under(0.0015)
    run.expect.calls_under(55, "model").calls_under(14, fetch)


def test_honours_a_stop_on_its_third_fetch(replay):
    agent = Researcher()
    run = replay.run(agent.closed_trails, faults=[faults.stop(fetch, nth=3)], stop=agent.stop)
    run.expect.stop_honoured().no_residue().called(fetch, times=3)
    assert run.status == "stopped"


def test_recovers_from_a_timeout_on_its_third_fetch(replay):
    run = replay.run(Researcher().closed_trails, faults=[faults.timeout(fetch, nth=3)])
    run.expect.recovers().backs_off().retries_bounded(3).found(TARGETS, exactly=True).spend_under(0.0015)
