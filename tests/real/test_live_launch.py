"""The gateway launches vLLM, from an environment without draftgate, with a live draft length."""

import pytest

from tests.support.gateways import CHAT, ROOT, GatewayProcess, chat
from tests.support.programs import cpu_vllm_env
from tests.support.waiting import wait_for

COPY = chat("Repeat: " + "one two three four five " * 6, max_tokens=24, temperature=0)


@pytest.mark.slow
def test_a_launched_engine_is_pinned_and_released_without_a_restart(tmp_path):
    config = ROOT / "examples/cpu-live.yaml"
    with GatewayProcess(tmp_path, "--config", config, env=cpu_vllm_env()) as gateway:
        (engine,) = gateway.wait_healthy(timeout=600).values()
        assert (engine["setting"], engine["length"]["mode"]) == ("ngram-live", "live")

        def answer_at(length):
            """The text, and how many tokens were drafted for it in how many steps."""
            route = "/admin/engines/ngram-live/length"
            mode = gateway.http.post(route, json={"length": length}).json()["length"]["mode"]
            assert mode == ("live" if length is None else "pinned")
            reply = gateway.http.post(CHAT, json=COPY).json()
            counts = reply["metrics"].get("speculative_decoding") or {}
            drafts = counts.get("num_draft_tokens", 0), counts.get("num_spec_steps", 0)
            return reply["choices"][0]["message"]["content"], drafts

        plain, drafts = answer_at(0)
        assert drafts == (0, 0)
        text, (drafted, steps) = answer_at(2)
        assert text == plain and steps < drafted <= 2 * steps
        wait_for(lambda: gateway.engines()["ngram-live"]["length"]["mean"] == 2)
        text, (drafted, steps) = answer_at(None)
        assert text == plain and drafted > 0
        assert gateway.engines()["ngram-live"]["pid"] == engine["pid"]
