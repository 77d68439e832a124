"""The JSON format of MLflow's saved views: run tables, chart cards and their layout."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

CHARACTER_WIDTH_PX = 7
IMAGE_ROW_HEIGHT_PX, IMAGE_CARD_HEADER_PX = 175, 130
MAX_VISIBLE_IMAGE_ROWS = 3
Card = dict[str, Any]
ViewState = dict[str, Any]


@dataclass(frozen=True)
class SavedView:
    """A named state of MLflow's runs page, stored as an experiment tag."""

    name: str
    state: ViewState
    shows_charts: bool

    @property
    def key(self) -> str:
        return self.name.replace(" ", "-")

    @property
    def tag_name(self) -> str:
        return f"mlflow.sharedViewState.{self.key}"

    @property
    def tag_value(self) -> str:
        return json.dumps({"name": self.name, "createdAt": 0, "state": json.dumps(self.state)})

    def get_url_path(self, experiment_id: str) -> str:
        """Return the path that opens this view in the MLflow UI."""
        mode = "CHART" if self.shows_charts else "TABLE"
        query = f"viewStateShareKey={self.key}&compareRunsMode={mode}&workflowType=machine_learning"
        return f"/#/experiments/{experiment_id}/runs?{query}"


def build_table_state(min_widths_px: dict[str, int]) -> ViewState:
    """Select and order the run table's columns, widening each to fit its name."""
    widths = {
        column: max(width, CHARACTER_WIDTH_PX * len(column))
        for column, width in min_widths_px.items()
    }
    return {"selectedColumns": list(widths), "columnOrder": list(widths), "columnWidths": widths}


def build_query_state(conditions: list[str]) -> ViewState:
    """Filter the runs to those that satisfy all `conditions`."""
    return {"searchFilter": " AND ".join(conditions)}


def build_sort_state(column: str, *, ascending: bool) -> ViewState:
    """Sort the runs by `column`."""
    return {"orderByKey": column, "orderByAsc": ascending}


def build_line_card(metric: str) -> Card:
    """Plot `metric` against the step."""
    return {"type": "LINE", "metricKey": metric, "xAxisKey": "step", "lineSmoothness": 0}


def build_scatter_card(x_key: str, y_metric: str, *, x_is_param: bool) -> Card:
    """Plot `y_metric` against a parameter or another metric."""
    return {
        "type": "SCATTER",
        "xaxis": {"type": "PARAM" if x_is_param else "METRIC", "key": x_key},
        "yaxis": {"type": "METRIC", "key": y_metric},
    }


def build_parallel_card(params: list[str], metric: str) -> Card:
    """Plot parallel coordinates. MLflow omits the runs that lack any of `params`."""
    return {"type": "PARALLEL", "selectedParams": params, "selectedMetrics": [metric]}


def build_image_card(image_keys: list[str], step: int) -> Card:
    """Show a grid with one row per image key and one column per run."""
    return {"type": "IMAGE", "imageKeys": image_keys, "step": step, "showRunParams": False}


def _build_section(name: str, cards: list[Card]) -> dict[str, Any]:
    section = {"uuid": name, "name": name, "display": bool(cards), "isReordered": True}
    if row_count := max((len(card.get("imageKeys", ())) for card in cards), default=0):
        height = IMAGE_CARD_HEADER_PX + IMAGE_ROW_HEIGHT_PX * min(MAX_VISIBLE_IMAGE_ROWS, row_count)
        return section | {"columns": 1, "cardHeight": height}
    return section | {"columns": min(2, len(cards) or 2)}


def build_chart_state(sections: dict[str, list[Card]], collapsed: Iterable[str]) -> ViewState:
    """Lay out the chart page.

    Args:
        sections: The cards of each section, by section name. Empty sections are omitted.
        collapsed: The names of the sections that MLflow generates and that should start collapsed.
    """
    sections = {name: cards for name, cards in sections.items() if cards}
    sections |= {name: [] for name in collapsed if name not in sections}
    return {
        "isAccordionReordered": True,  # otherwise MLflow places its generated sections first
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [_build_section(name, cards) for name, cards in sections.items()],
        "compareRunCharts": [
            {"uuid": f"{name}{index}", "metricSectionId": name, **card}
            for name, cards in sections.items()
            for index, card in enumerate(cards)
        ],
    }
