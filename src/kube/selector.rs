//! Label selectors. An unknown field is an error, because a misspelt one would select everything.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::util::Text;

pub type Labels = BTreeMap<Text, Text>;

/// A list of selectors of which any may match, as MetalLB writes them. An empty list matches everything.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Selectors(Vec<Selector>);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Option::is_none")]
    match_labels: Option<BTreeMap<Text, Text>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    match_expressions: Option<Vec<Checked>>,
}

/// An expression whose values suit its operator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Expression")]
struct Checked(Expression);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Expression {
    key: Text,
    operator: Operator,
    values: Option<Vec<Text>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl TryFrom<Expression> for Checked {
    type Error = &'static str;

    fn try_from(expression: Expression) -> Result<Self, Self::Error> {
        let has_values = expression.values.as_ref().is_some_and(|values| !values.is_empty());
        match expression.operator {
            Operator::In | Operator::NotIn if !has_values => Err("In and NotIn need values"),
            Operator::Exists | Operator::DoesNotExist if has_values => {
                Err("Exists and DoesNotExist take no values")
            }
            _ => Ok(Self(expression)),
        }
    }
}

impl Selectors {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The selectors. An empty list gives one selector that matches everything.
    pub fn alternatives(&self) -> &[Selector] {
        static EVERYTHING: [Selector; 1] =
            [Selector { match_labels: None, match_expressions: None }];
        if self.is_empty() { &EVERYTHING } else { &self.0 }
    }

    pub fn match_any(&self, labels: &Labels) -> bool {
        self.alternatives().iter().any(|selector| selector.matches(labels))
    }
}

impl Selector {
    pub fn from_label(key: &str, value: &str) -> Self {
        Self { match_labels: Some([(key.into(), value.into())].into()), match_expressions: None }
    }

    pub fn keys(&self) -> impl Iterator<Item = &Text> {
        let tested =
            self.match_expressions.iter().flatten().map(|Checked(expression)| &expression.key);
        self.match_labels.iter().flat_map(BTreeMap::keys).chain(tested)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matches_with(labels, None)
    }

    /// Whether the selector would match if `extra_key` were among the labels, with an empty value.
    pub fn matches_with(&self, labels: &Labels, extra_key: Option<&str>) -> bool {
        let label = |key: &Text| match labels.get(key) {
            Some(value) => Some(value.as_str()),
            None if extra_key == Some(key.as_str()) => Some(""),
            None => None,
        };
        let holds = |Checked(Expression { key, operator, values }): &Checked| {
            let is_listed = values.iter().flatten().any(|value| label(key) == Some(value));
            match operator {
                Operator::In => is_listed,
                Operator::NotIn => !is_listed,
                Operator::Exists => label(key).is_some(),
                Operator::DoesNotExist => label(key).is_none(),
            }
        };
        self.match_labels.iter().flatten().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().flatten().all(holds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_match_as_in_kubernetes_or_are_refused() {
        let labels = [("a".into(), "1".into())].into();
        let expression = |rest| format!(r#"{{"matchExpressions":[{{"key":{rest}}}]}}"#);
        for (json, matches) in [
            ("{}".to_owned(), Some(true)),
            (r#"{"matchLabels":{"a":"2"}}"#.into(), Some(false)),
            (r#"{"matchLabel":{"a":"2"}}"#.into(), None),
            (expression(r#""a","operator":"In","values":["1","2"]"#), Some(true)),
            (expression(r#""b","operator":"NotIn","values":["1"]"#), Some(true)),
            (expression(r#""b","operator":"Exists""#), Some(false)),
            (expression(r#""a","operator":"DoesNotExist""#), Some(false)),
            (expression(r#""a","operator":"In""#), None),
        ] {
            assert_eq!(
                serde_json::from_str::<Selector>(&json)
                    .ok()
                    .map(|selector| selector.matches(&labels)),
                matches,
                "{json}"
            );
        }
    }
}
