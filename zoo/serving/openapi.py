"""The OpenAPI 3.1 document of a served model."""

from collections.abc import Mapping
from typing import Any

from zoo.serving.request_body import MAX_BODY_BYTES, MAX_ROW_COUNT
from zoo_featurestore.columns.column import ColumnType

type Schema = dict[str, Any]

_CELL_SCHEMAS: dict[str, Schema] = {
    "level": {"type": ["string", "number", "boolean", "null"], "description": "A category, seen in training or not."},
    "number": {"type": ["number", "null"]},
    "time": {"type": ["string", "number"], "description": "A time, written as in the training data."},
    "multi": {
        "type": ["string", "array", "null"],
        "items": {"type": ["string", "integer"]},
        "description": "Categories: an array in every row, or a text with the separator of the training data.",
    },
}
_STRING: Schema = {"type": "string"}
_ERROR_DESCRIPTIONS = {
    "400": "The body is not JSON.",
    "401": "The bearer token is missing or wrong.",
    "403": "The Host header does not name a loopback address.",
    "408": "The body arrived too slowly.",
    "413": f"The request exceeds a limit, such as {MAX_BODY_BYTES:,} bytes or {MAX_ROW_COUNT:,} rows.",
    "422": "A field is missing or invalid.",
    "429": "Too many large requests are queued.",
    "503": "The first model is still loading.",
}


def build_openapi_document(input_schema: Mapping[str, ColumnType], run_id: str, requires_token: bool) -> Schema:
    """Return the document for the model `run_id` with `input_schema`, with bearer security if `requires_token`."""
    responses = {status: _describe_response(text, "Error") for status, text in _ERROR_DESCRIPTIONS.items()}
    request_schema = {"oneOf": [_get_reference("RowsRequest"), _get_reference("CandidatesRequest")]}
    predict_operation = {
        "operationId": "predict",
        "requestBody": {"required": True, "content": {"application/json": {"schema": request_schema}}},
        "responses": {"200": _describe_response("One probability for each row, in order.", "Scores"), **responses},
    }
    health_responses = {"200": {"description": "The process responds."}}
    readiness_responses = {"200": {"description": "A model is loaded."}, "503": {"description": "Loading or draining."}}
    metrics_responses = {"200": {"description": "Metrics in the Prometheus text format."}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickzoo", "version": run_id},
        "security": [{"bearer": []}] if requires_token else [],
        "paths": {
            "/predict": {"post": predict_operation},
            "/health": {"get": {"operationId": "getHealth", "security": [], "responses": health_responses}},
            "/ready": {"get": {"operationId": "getReadiness", "security": [], "responses": readiness_responses}},
            "/metrics": {"get": {"operationId": "getMetrics", "responses": metrics_responses}},
        },
        "components": {
            "schemas": _build_schemas(input_schema),
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_schemas(input_schema: Mapping[str, ColumnType]) -> dict[str, Schema]:
    cells = {name: _CELL_SCHEMAS[column_type] for name, column_type in sorted(input_schema.items())}
    rows = {"type": "array", "maxItems": MAX_ROW_COUNT, "items": _get_reference("Row")}
    candidates = rows | {"items": _get_reference("PartialRow")}
    scores = {
        "probabilities": {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}},
        "model": _describe_object({"name": _STRING, "run_id": _STRING, "source": _STRING}),
        "warnings": {"type": "array", "items": _STRING},
    }
    return {
        "Row": {"type": "object", "properties": cells, "required": list(cells)},
        "PartialRow": {
            "type": "object",
            "properties": cells,
            "description": "Each column must be in exactly one of the context and the candidates.",
        },
        "RowsRequest": _describe_object({"rows": rows}),
        "CandidatesRequest": _describe_object({"context": _get_reference("PartialRow"), "candidates": candidates}),
        "Scores": _describe_object(scores),
        "Error": _describe_object({"error": _STRING}),
    }


def _describe_object(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _describe_response(description: str, schema_name: str) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": _get_reference(schema_name)}}}


def _get_reference(schema_name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{schema_name}"}
