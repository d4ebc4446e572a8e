import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from blends import make_blend
from prism_infer import Preset
from prism_infer.policy.storage import save_preset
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
        page.locator("#explain").check()
        assert page.locator(".reply").all_text_contents() == [HTML, HTML]
        assert page.locator(".reply span[title*=negative]").count() == 2 * len(HTML)
        assert page.locator(".reply img, .reply b").count() == 0


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    make_policy().save_pretrained(folder := tmp_path_factory.mktemp("policy"))
    save_preset(folder, "fine", Preset(weights={"a": 0.556568, "b": 0.443432}, gamma=0.123, strength=3))
    with serve(folder, "--api-key", "sesame") as server:
        yield server


def open_with_key(page, server):
    page.goto(server.url)
    page.fill("#key", "sesame")
    page.get_by_text("Connect").click()
    expect(page.locator(".pane")).to_have_count(2)
    page.fill("#max-tokens", "24")
    return [page.get_by_role("region", name=f"{name} weighting") for name in ("First", "Second")]


def test_the_copied_request_gives_the_panes_reply(page, keyed):
    first, second = open_with_key(page, keyed)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.fill("#prompt", 'it\'s "$HOME" `date` \\ é 😀\nnext')
    page.fill("#temperature", "0.8")
    first.get_by_label("a", exact=True).fill("0.56")
    second.locator("select").select_option("fine")
    shown, environment = replies(page, page.locator("#generate").click), os.environ | {"PRISM_API_KEY": "sesame"}
    for pane, reply in zip((first, second), shown, strict=True):
        copied = {}
        for form in ("curl", "Python"):
            pane.get_by_role("button", name=form).click()
            expect(pane.locator(".copied")).to_have_text("Copied.")
            copied[form] = page.evaluate("navigator.clipboard.readText()")
        by_curl = subprocess.check_output(["sh", "-c", copied["curl"]], env=environment, stderr=subprocess.DEVNULL)
        assert json.loads(by_curl)["choices"][0]["message"]["content"] == reply
        assert (
            subprocess.check_output([sys.executable, "-c", copied["Python"]], env=environment).decode() == reply + "\n"
        )
        assert "sesame" not in str(copied) and ('"a":0.56' if pane is first else '"weights":"fine"') in copied["curl"]


def test_the_token_view_keeps_the_reply_and_works_by_keyboard(page, keyed):
    (first, _), requests = open_with_key(page, keyed), []
    before = replies(page, page.locator("#generate").click)
    page.on("request", requests.append)
    page.locator("#explain").check()
    assert page.locator(".reply").all_text_contents() == before and not requests
    expect(first.locator(".legend span")).to_have_text(["a", "b"])
    first.get_by_label("strength").focus()
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert first.locator(".detail").text_content() == first.locator(".reply span").nth(1).get_attribute("title")


def test_both_panes_answer_one_prompt_or_say_that_they_are_stale(page, keyed):
    first, _ = open_with_key(page, keyed)
    old = replies(page, page.locator("#generate").click)
    page.fill("#prompt", "")
    first.get_by_label("a", exact=True).fill("0.3")
    expect(page.locator(".stale-note:visible")).to_have_count(2)
    page.fill("#prompt", "another")
    new = replies(page, lambda: first.get_by_label("a", exact=True).fill("0.4"))
    assert new[1] != old[1] and page.locator(".stale-note:visible").count() == 0


def test_failures_say_what_to_do_and_the_sliders_stay(page, keyed):
    first, _ = open_with_key(page, keyed)
    replies(page, lambda: first.get_by_label("a", exact=True).fill("0.3"))
    for answer, advice in [
        (lambda route: route.abort(), "Check that prism-infer serve is running"),
        (lambda route: route.fulfill(status=502, body="<html>Bad Gateway"), "answered 502"),
        (lambda route: route.fulfill(status=401, body="{}"), "Enter this server's API key"),
    ]:
        page.route("**/completions", answer)
        page.locator("#generate").click()
        expect(first.locator(".status")).to_contain_text(advice)
    page.get_by_text("Connect").click()
    expect(page.locator("#login")).to_be_hidden()
    assert first.get_by_label("a", exact=True).input_value() == "0.3"


def test_it_fits_a_phone(page, keyed):
    page.set_viewport_size({"width": 320, "height": 640})
    first, _ = open_with_key(page, keyed)
    replies(page, page.locator("#generate").click)
    first.get_by_role("button", name="curl").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert first.get_by_label("a", exact=True).bounding_box()["height"] >= 44
