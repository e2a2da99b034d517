"""Reading what the UI shows."""

from tests.support.waiting import eventually


def lines(app):
    return [strip.text for strip in app.screen._compositor.render_strips()]


def text(app):
    """With wrapped lines joined again, so that a test need not know where they break."""
    return " ".join(" ".join(lines(app)).replace("│", " ").split())


def listed(app):
    """The fleet table's node names, from the top."""
    return [
        line[4:].split()[0]
        for line in lines(app)
        if line[2:4] in ("✖ ", "▲ ", "? ", "✔ ") and line[0] != "│"
    ]


def cursor(app):
    return next(line[4:].split()[0] for line in lines(app) if line.startswith("❯"))


async def shows(app, *fragments):
    try:
        await eventually(lambda: all(fragment in text(app) for fragment in fragments))
    except AssertionError:
        raise AssertionError(f"{fragments} not in:\n" + "\n".join(lines(app))) from None
