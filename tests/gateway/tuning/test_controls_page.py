"""The tuner's controls on the dashboard, in headless Chromium."""

from playwright.async_api import expect

from tests.gateway.monitoring.test_page import page, poll  # noqa: F401
from tests.gateway.tuning.test_auto import traffic
from tests.gateway.tuning.test_controls import kept, policy_file, runs  # noqa: F401
from tests.support.gateways import served
from tests.support.tuning import report, waits_for


async def test_an_operator_rolls_back_resumes_rejects_and_pins(policy_file, page):  # noqa: F811
    candidates = [{"method": name, "lengths": [4]} for name in ("mtp", "eagle3")]
    async with served(kept(policy_file("approve", candidates=candidates), 4)) as gateway:
        await runs(gateway, "mtp-4")
        await page.goto(f"{gateway.url}/dashboard")
        controls = page.locator("#controls")

        async def press(name):
            await controls.get_by_role("button", name=name).click()

        await expect(controls).to_contain_text("though the policy file says plain")
        await press("Roll back all")  # its question is dismissed
        await press("Pin: b")
        await expect(controls).to_contain_text("It is left alone: it was pinned")
        assert [each["verb"] for each in report(gateway)["orders"]] == ["pin"]
        await press("Unpin: b")
        await expect(controls.get_by_role("status")).to_contain_text("may change b again")

        async with traffic(gateway):
            await waits_for(gateway, "approval to try eagle3-4")
        await poll(page)
        await expect(controls.get_by_role("button", name="Approve")).to_be_visible()
        await press("Reject")
        await expect(controls.get_by_role("status")).to_contain_text("is rejected")

        page.once("dialog", lambda dialog: dialog.accept())
        await press("Roll back all")
        await expect(controls.locator(".heading")).to_contain_text("paused")
        await runs(gateway, "plain")
        await press("Resume")
        await expect(controls.get_by_role("button", name="Pause")).to_be_visible()
