"""Markup for names, and visiting a view while checking that it stayed text."""

from urllib.parse import quote, urlencode

# Plotly would make a link of this, HTML an image too, and an inline script would end at it.
MARKUP = "<a/href=#x></script><img/src=x><b>&amp;%{y}"


def address(view, name=None, **query):
    return "/".join(filter(None, [view, name and quote(name, safe="")])) + f"?{urlencode(query)}" * bool(query)


def follow(page, link):
    """Click what leads to another view, and return that view's text."""
    page.evaluate("document.querySelector('main').setAttribute('aria-busy', 'true')")
    link.click()
    return settled(page)


def column(page, number=1):
    return page.locator(f"main tbody td:nth-child({number})").all_inner_texts()


def drawn(page):
    return page.evaluate("Object.fromEntries(document.querySelector('.chart').data.map(t => [t.name, t.y]))")


def settled(page):
    """Wait for the view and its charts, and return its text."""
    page.locator("main:not([aria-busy]) h1").first.wait_for()
    page.locator(".chart:not(.js-plotly-plot)").first.wait_for(state="detached")
    assert page.locator("main img, main b, main script, .chart a, a[href='#x']").count() == 0
    return page.locator("main").inner_text()


def visit(page, url):
    """A change of the fragment alone returns before the page has noticed it."""
    page.evaluate("document.querySelector('main')?.setAttribute('aria-busy', 'true')")
    page.goto(url)
    return settled(page)
