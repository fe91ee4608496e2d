"""Prints CRDs for cert-manager's Certificate and the Prometheus Operator's PodMonitor and PrometheusRule.

Their schemas come from cloudcoil's models, which are generated from those projects' CRDs. Fields, types, enums and
patterns survive that; CEL rules do not.
"""

import json

from cloudcoil.models.cert_manager.v1 import Certificate
from cloudcoil.models.prometheus_operator.v1 import PodMonitor, PrometheusRule

KEPT = {"type", "required", "enum", "pattern", "minLength", "maxLength", "minItems", "minimum", "maximum"}


def structural(schema, definitions):
    """The schema as an API server takes it: with no references, and no union but that of integer and string."""
    if "$ref" in schema:
        return structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        choices = [structural(one, definitions) for one in schema["anyOf"] if one.get("type") != "null"]
        return choices[0] if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
    result = {key: value for key, value in schema.items() if key in KEPT}
    if "const" in schema:
        result["enum"] = [schema["const"]]
    if "properties" in schema:
        result["properties"] = {
            name: structural(one, definitions) for name, one in schema["properties"].items()
        }
    for key in ("items", "additionalProperties"):
        if key in schema:
            result[key] = structural(schema[key], definitions)
    return result


for model in (Certificate, PodMonitor, PrometheusRule):
    schema = model.model_json_schema()
    fields, kind = schema["properties"], model.__name__
    group, version = fields["apiVersion"]["default"].split("/")
    plural = f"{kind.lower()}s"
    root = {"type": "object", "properties": {"spec": structural(fields["spec"], schema["$defs"])}}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": root}}
            ],
        },
    }
    print(json.dumps(crd))
