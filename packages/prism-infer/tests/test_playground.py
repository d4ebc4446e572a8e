import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blends import make_blend
from servers import serve
from tiny import make_policy, scripted_policy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HTML = "<img src=x onerror=alert(1)><b>hi</b>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def replies(page, action):
    with page.expect_request("**/completions"):
        action()
    for status in page.locator(".status").all():
        expect(status).to_contain_text("tokens")
    return page.locator(".reply").all_text_contents()


def test_moving_a_slider_changes_that_reply(page, tmp_path):
    make_policy().save_pretrained(tmp_path)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with serve(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator(".pane")).to_have_count(2)
        page.fill("#max-tokens", "16")
        page.fill("#prompt", "hi")
        left, right = replies(page, page.locator("#generate").click)
        moved = replies(page, lambda: page.get_by_label("a", exact=True).first.fill("0"))
        stretched = replies(page, lambda: page.get_by_label("strength").first.fill("4"))
    assert left != right and moved[0] != left and moved[1] == right
    assert moved[0] == make_policy().generate(["hi"], {"a": 0, "b": 1}, max_new_tokens=16)[0].text
    assert stretched[0] == make_policy().generate(["hi"], {"a": 0, "b": 1}, strength=4, max_new_tokens=16)[0].text
    assert stretched[0] != moved[0]
    assert all(url.startswith(server.url) for url in requested)


def test_a_blend_has_a_slider_for_each_reward_that_is_not_always_on(page, tmp_path):
    policy = make_blend()
    policy.config = policy.config.model_copy(update={"always_on": {"format": 0.25}})
    policy.save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator(".pane").first.locator(".sliders span")).to_have_text(["a", "b", "c", "strength"])
        expect(page.locator("#explain")).to_be_disabled()
        page.fill("#max-tokens", "16")
        left, right = replies(page, page.locator("#generate").click)
    assert left != right


def test_html_stays_text_behind_an_api_key(page, tmp_path):
    scripted_policy(HTML).save_pretrained(tmp_path)
    with serve(tmp_path, "--api-key", "sesame") as server:
        page.goto(server.url)
        page.fill("#key", "sesame")
        page.get_by_text("Connect").click()
        expect(page.locator(".pane")).to_have_count(2)
        page.fill("#prompt", "hi")
        assert replies(page, page.locator("#generate").click) == [HTML, HTML]
        assert page.locator(".reply *").count() == 0
        assert replies(page, page.locator("#explain").check) == [HTML + "</s>"] * 2
        assert page.locator(".reply span[title*=negative]").count() == 2 * (len(HTML) + 1)
        assert page.locator(".reply img, .reply b").count() == 0
