"""The section and the findings on the origins of a backtest."""

from collections.abc import Callable, Iterator, Sequence

from zoo.evaluation.backtest.result import Backtest
from zoo.evaluation.estimates import CandidateMetrics, Interval
from zoo.reporting.charts import Axis, Line, Plot
from zoo.reporting.findings import Finding, get_verdict
from zoo.reporting.rendering import Section
from zoo.reporting.report_data import ReportData

MAX_AUC_GAP = 0.02  # by which validation may exceed the evaluated rows without a warning


def build_origins(report: ReportData, backtest: Backtest) -> Section:
    """Return the section with the metrics of `backtest` at each origin, in the styles of `report`."""
    styles = [report.get_style(index) for index in range(len(backtest.mean.models))]
    context = {
        "origins": [*backtest.origins, backtest.mean],
        "styles": styles,
        "plots": _create_plots(backtest, styles) if len(backtest.origins) > 1 else {},
        "get_verdict": get_verdict,
    }
    return Section("Origins", "origins.html", context)


def _create_plots(backtest: Backtest, styles: Sequence[str]) -> dict[str, Plot]:
    origins = backtest.origins

    def create_line(name: str, values: Sequence[float], style: str) -> Line:
        return Line(name, range(len(origins)), values, style, has_markers=style != "baseline")

    def create_model_lines(get_metric: Callable[[CandidateMetrics], Interval]) -> list[Line]:
        return [
            create_line(model.name, [get_metric(origin.models[index]).value for origin in origins], styles[index])
            for index, model in enumerate(backtest.mean.models)
        ]

    validation_aucs = [origin.validation_aucs[0] for origin in origins]
    observed_rates = [origin.positive_rate for origin in origins]
    predicted_rates = [origin.positive_rate * origin.models[0].calibration.value for origin in origins]
    lines_by_title = {
        "Log loss": create_model_lines(lambda model: model.logloss),
        "AUC": [*create_model_lines(lambda model: model.auc)[:-1], create_line("validation", validation_aucs, "ink")],
        "Calibration": create_model_lines(lambda model: model.calibration),
        "Positive rate": [
            create_line("predicted", predicted_rates, styles[0]),
            create_line("observed", observed_rates, "ink"),
        ],
    }
    x_axis = Axis("Origin", 0, len(origins) - 1, lambda index: origins[int(index)].origin, has_integer_ticks=True)
    return {
        title: Plot(lines, x_axis, Axis.from_values(title, [line.y for line in lines]))
        for title, lines in lines_by_title.items()
    }


def generate_findings(backtest: Backtest) -> Iterator[Finding]:
    """Yield how the validation AUC of `backtest` compares with the AUC after the origins."""
    validation_auc = backtest.mean.validation_aucs[0]
    auc = backtest.mean.models[0].auc
    comparison = f"AUC {validation_auc:.3f} in validation, and {auc.value:.3f} on what followed"
    if validation_auc - auc.value < MAX_AUC_GAP:
        yield Finding("better", f"Validation is not optimistic: {comparison}.")
    elif validation_auc <= auc.high:
        yield Finding("within", f"Validation may be optimistic: {comparison}, which is within noise.")
    else:
        yield Finding("worse", f"Validation is optimistic: {comparison}.")
