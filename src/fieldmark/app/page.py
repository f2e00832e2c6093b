"""The Gradio page. It sends photos to POST /predict, as any program does.

Gradio's own upload components are not used: they keep files on the server, accept paths and
addresses in place of a photo, and record every event for as long as the server runs.
"""

from importlib.resources import files

import gradio
from starlette.applications import Starlette

from fieldmark.inference.model import Model

_NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def mount_page(app: Starlette, model: Model, max_upload_mb: float) -> None:
    with gradio.Blocks(title="fieldmark", analytics_enabled=False) as page:
        gradio.Markdown(
            f"# fieldmark\nThis model knows {len(model.classes):,} classes. Photos may have up to "
            f"{max_upload_mb:g} MB each, and the server keeps none of them."
        )
        gradio.HTML(
            html_template=_text("drop.html"),
            css_template=_text("drop.css"),
            js_on_load=_text("drop.js"),
            apply_default_css=False,
        )
        for note in model.notes:
            gradio.Markdown(note)
    # Mounted, never launched: only `launch` can open a public link.
    gradio.mount_gradio_app(
        app,
        page,
        "/",
        theme=gradio.themes.Default(primary_hue="sky", font=["system-ui", "sans-serif"]),
        footer_links=[],
        ssr_mode=False,
        mcp_server=False,
        pwa=False,
        enable_monitoring=False,
        app_kwargs={"telemetry": _NO_TELEMETRY},  # FastAPI's
    )


def _text(name: str) -> str:
    return files("fieldmark.app").joinpath(name).read_text(encoding="utf-8")
