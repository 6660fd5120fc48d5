//! Collects the operations of nested and merged routers into one valid document.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;

use http::StatusCode;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::{HttpMethod, OpenApi, RefOr, Required, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::problem::add_problem_responses;
use crate::request::pattern::{join_paths, list_parameter_names};
use crate::response::ProblemDetails;

#[derive(Default)]
pub(super) struct Description {
    /// Everything but `operations`.
    document: OpenApi,
    /// Kept apart until their prefixes are known.
    operations: Vec<RoutedOperation>,
    /// The names that different schemas have. utoipa also lists schemas that nothing refers to, so
    /// a conflict is not yet an error.
    conflicting_names: BTreeSet<String>,
    pub(super) has_problem_details: bool,
}

struct RoutedOperation {
    /// In the router's syntax.
    path: String,
    method: HttpMethod,
    operation: Operation,
}

impl From<OpenApi> for Description {
    fn from(document: OpenApi) -> Self {
        Self {
            document,
            ..Self::default()
        }
    }
}

impl Description {
    pub(super) fn add_operation(&mut self, path: String, method: HttpMethod, operation: Operation) {
        self.operations.push(RoutedOperation {
            path,
            method,
            operation,
        });
    }

    pub(super) fn add_schemas(
        &mut self,
        schemas: impl IntoIterator<Item = (String, RefOr<Schema>)>,
    ) {
        for (name, schema) in schemas {
            let existing = &mut self.document.components.get_or_insert_default().schemas;
            if *existing
                .entry(name.clone())
                .or_insert_with(|| schema.clone())
                != schema
            {
                self.conflicting_names.insert(name);
            }
        }
    }

    pub(super) fn merge(&mut self, prefix: Option<&str>, mut other: Self) {
        other.apply_problem_details();
        let add_prefix = |path: String| match prefix {
            Some(prefix) => join_paths(prefix, &path),
            None => path,
        };
        for mut routed in other.operations {
            routed.path = add_prefix(routed.path);
            // The other router's default security must not apply to this router's operations.
            let security = &mut routed.operation.security;
            *security = security.take().or_else(|| other.document.security.clone());
            self.operations.push(routed);
        }
        other.document.security = None;
        let paths = &mut other.document.paths.paths;
        *paths = (mem::take(paths).into_iter())
            .map(|(path, item)| (add_prefix(path), item))
            .collect();
        if let Some(components) = &mut other.document.components {
            self.add_schemas(mem::take(&mut components.schemas));
        }
        self.conflicting_names.extend(other.conflicting_names);
        self.document.merge(other.document);
    }

    fn apply_problem_details(&mut self) {
        if self.has_problem_details {
            self.add_schemas([(ProblemDetails::name().into(), ProblemDetails::schema())]);
            for routed in &mut self.operations {
                add_problem_responses(&mut routed.operation.responses);
            }
        }
    }

    /// utoipa's default `operationId` is the function's name, which is unique only in its module.
    fn make_operation_ids_unique(&mut self) {
        let mut counts: HashMap<String, usize> = HashMap::new();
        for routed in &self.operations {
            if let Some(id) = &routed.operation.operation_id {
                *counts.entry(id.clone()).or_default() += 1;
            }
        }
        let mut used_ids: HashSet<String> = counts.keys().cloned().collect();
        for routed in &mut self.operations {
            if let Some(id) = &mut routed.operation.operation_id
                && counts[id] > 1
            {
                let suffix = format!("{} {}", serde_json::json!(routed.method), routed.path);
                let words = suffix.split(|character: char| !character.is_alphanumeric());
                for word in words.filter(|word| !word.is_empty()) {
                    id.extend(["_", word]);
                }
                while !used_ids.insert(id.clone()) {
                    id.push('_');
                }
            }
        }
    }

    #[track_caller]
    pub(super) fn into_openapi(mut self) -> OpenApi {
        self.apply_problem_details();
        self.make_operation_ids_unique();
        for mut routed in self.operations {
            routed.declare_path_parameters();
            routed.add_response_descriptions();
            // OpenAPI has no syntax for a wildcard.
            let path = routed.path.replace("{*", "{");
            let paths = &mut self.document.paths;
            paths.add_path_operation(path, vec![routed.method], routed.operation);
        }
        for name in &self.conflicting_names {
            let text = self.document.to_json().unwrap_or_default();
            assert!(
                !text.contains(&format!("\"#/components/schemas/{name}\"")),
                "two different types have the schema name `{name}`; rename one with `#[schema(as = ..)]`"
            );
        }
        self.document
    }
}

impl RoutedOperation {
    /// OpenAPI 3.1 requires them, and utoipa does not.
    fn add_response_descriptions(&mut self) {
        for (status, response) in &mut self.operation.responses.responses {
            if let RefOr::T(response) = response
                && response.description.is_empty()
            {
                let code = status.parse::<StatusCode>().ok();
                let reason = code.and_then(|code| code.canonical_reason());
                response.description = reason.unwrap_or(status).into();
            }
        }
    }

    /// OpenAPI requires each one to be declared, and a handler's attribute cannot know those of
    /// its prefix.
    fn declare_path_parameters(&mut self) {
        for name in list_parameter_names(&self.path) {
            let parameters = self.operation.parameters.get_or_insert_default();
            let is_declared = parameters.iter().any(|parameter| {
                matches!(parameter, RefOr::T(parameter)
                    if parameter.name == name && parameter.parameter_in == ParameterIn::Path)
            });
            if !is_declared {
                let parameter = ParameterBuilder::new()
                    .name(name)
                    .parameter_in(ParameterIn::Path)
                    .required(Required::True)
                    .schema(Some(String::schema()));
                parameters.push(RefOr::T(parameter.build()));
            }
        }
    }
}
