import pytest

pytest.register_assert_rewrite("tests.conformance.features")


@pytest.fixture(autouse=True)
def _sdks_stay_on_this_machine(monkeypatch):
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_TELEMETRY": "False",
    }.items():
        monkeypatch.setenv(name, value)
