"""report.html in a real browser."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import rlhf
from rlhf.reports import html
from tests import tiny
from tests.commands.test_gate import digits, model_that_likes
from tests.reported import evaluation, run_folder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)><b>&amp; %{y}<!--<script>"

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("NEEDS_BROWSER"), reason="needs Chromium on PATH")


@pytest.fixture(autouse=True)
def without_plotly():
    """Overrides the shared fixture, so that these reports get the real Plotly."""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, *folders, width=1200, path=None):
    """Opens the report with every chart drawn. The page must make no request and log no error."""
    path = path or html.report(folders, None).resolve()
    problems = []
    with browser.new_page(viewport={"width": width, "height": 8000}) as page:
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.as_uri())
        expect(page.locator(".chart.js-plotly-plot")).to_have_count(page.locator("figure").count(), timeout=60_000)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not problems


def test_a_runs_samples_are_searched_and_coloured(browser):
    def unless_short(prompts, completions):
        return [
            float("nan") if p == "so" else score for p, score in zip(prompts, tiny.lower_case(completions), strict=True)
        ]

    result = tiny.train(reward=unless_short, learning_rate=1e-2)
    logged = [sample for sample in tiny.read_lines(result.output / "samples.jsonl") if sample["iteration"] == 2]
    with opened(browser, result.output, width=380) as page:
        assert page.locator("#rows .row").count() == 3
        page.fill("#search", "OF TRAIN")
        after = next(sample for sample in logged if sample["prompt"] == "of training")
        tokens = page.locator("#rows .completion").nth(1).locator(".token")
        assert page.locator("#rows .row").count() == 1 and tokens.all_text_contents() == after["tokens"]
        assert float(tokens.first.get_attribute("title").removeprefix("KL ")) == after["token_kls"][0] > 0
        page.fill("#search", "")
        page.select_option("#colour", "advantage")
        title = page.locator("#rows .token").first.get_attribute("title")
        assert float(title.removeprefix("Advantage ")) == logged[0]["token_advantages"][0]
        assert "'unless_short' returned nan" in page.locator("#failures summary").inner_text()


def test_html_in_a_runs_texts_is_shown_as_text(browser):
    text = f"</script>{MARKUP}"
    lines = [evaluation(n, n, n, **{f"judge/{text}/mean": 1}) | {"time/iteration": 1} for n in (0, 1)]
    sample = {"iteration": 1, "split": "eval", "prompt": text, "completion": text, "reward": 1}
    samples = [sample | {"tokens": [text], "token_kls": [1]}, sample | {"failure": text}]
    runs = [run_folder(name, lines, samples, [{"iteration": 1, "text": text}], model=name) for name in (MARKUP, "b")]
    with opened(browser, *runs) as page:
        assert page.locator("main img, main script, main b:not(figcaption > b)").count() == 0
        assert page.title() == f"{MARKUP}, b" and page.locator("h1").first.text_content() == MARKUP
        for selector in (
            ".advice",
            "dl",
            "#rows .prompt",
            "#rows .token",
            "#failures summary",
            "figcaption:has-text('judge')",
        ):
            assert text in page.locator(selector).first.text_content()
        assert MARKUP in page.locator(".chart .ytick").all_text_contents()


@pytest.mark.parametrize("width", [360, 1200])
def test_the_gates_page_shows_users_markup_as_text(browser, width):
    text = f"</script>{MARKUP}"
    old, new = model_that_likes(MARKUP, "0123"), model_that_likes("new", "<b>")
    sets = {
        "a": {"prompts": [text + str(n) for n in range(6)], "evaluation": {"judges": {"spec": digits, "name": text}}}
    }
    found = rlhf.evaluate(new, baseline=old, sets=sets, reward=digits, max_new_tokens=6, progress=False)
    with opened(browser, width=width, path=found.output / "report.html") as page:
        assert page.locator("main img, main script, main b").count() == 0
        assert page.inner_text("main").startswith("The model fails.") and text in page.inner_text(".headline")
        assert page.locator(".worst .prompt").first.text_content().startswith(text)
        answers = {row[side]["episodes"][0]["completion"] for row in found.rows for side in ("before", "after")}
        assert len(answers.intersection(page.locator(".worst .completion").all_text_contents())) > 6


def test_a_supervised_runs_answers_and_mistakes_are_shown_as_text(browser):
    text = f"</script>{MARKUP}"
    lines = [{"iteration": n, "eval/loss": 1} for n in range(3)]
    sample = {"split": "eval", "prompt": text, "completion": text}
    answers = [sample | {"iteration": n, "ending": "length"} for n in (0, 2)]
    with opened(browser, run_folder("tuned", lines, answers, data="a.jsonl"), width=380) as page:
        assert page.locator("#rows .quiet").all_text_contents() == ["Before · cut off", "After iteration 2 · cut off"]
        assert page.locator("#rows .completion").all_text_contents() == [text] * 2
        assert "Invalid" not in page.inner_text("main") and not page.is_visible("#colour")
    pair = sample | {"iteration": 2, "row": 0, "reward": -1, "rejected": "b", "rejected_reward": 1, "probability": 0.12}
    thumb = sample | {"iteration": 2, "row": 1, "reward": 3, "label": False, "probability": 0.05}
    mistakes = [pair | {"iteration": 1, "row": 2}, pair | {"probability": 0.2}, pair, thumb]
    with opened(browser, run_folder("reward", lines, mistakes, preferences="a.jsonl"), width=380) as page:
        assert page.locator(".mistakes .completion").all_text_contents() == [text, text, "b"]
        labels = ["Thumb down · score 3", "Chosen · score -1", "Rejected · score 1"]
        assert page.locator(".episodes .quiet").all_inner_texts() == labels and "12.0%" in page.inner_text(".mistakes")
        assert page.locator("main img, main script, #samples").count() == 0


@pytest.mark.parametrize("lines", [[], [{"iteration": n, "loss": 1 / n, "eval/loss": 1} for n in range(1, 10_001)]])
def test_the_page_opens_for_an_empty_run_and_for_a_long_one(browser, lines):
    with opened(browser, run_folder("run", lines, data="a.jsonl")) as page:
        assert page.locator("figure").count() == bool(lines) and "held-out" in page.locator(".headline").inner_text()
