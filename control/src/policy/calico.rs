//! The plain part of Calico's selector language: simple terms joined by `&&`.

use causeway_model::Requirement;

/// `None` for anything else, which must then be taken to select everything.
pub fn requirements(selector: &str) -> Option<Vec<Requirement>> {
    selector.split("&&").map(str::trim).filter(|term| *term != "all()").map(term).collect()
}

fn term(text: &str) -> Option<Requirement> {
    let unnegated = text.strip_prefix('!');
    if let Some(key) = unnegated.unwrap_or(text).strip_prefix("has(") {
        return requirement(key.strip_suffix(')')?, None, unnegated.is_some());
    }
    let (key, rest) = text.split_at(text.find([' ', '=', '!'])?);
    let rest = rest.trim_start();
    let operators = [("==", false), ("!=", true), ("in ", false), ("not in ", true)];
    let (operand, negated) =
        operators.iter().find_map(|(sign, negated)| Some((rest.strip_prefix(sign)?.trim(), *negated)))?;
    let values = match rest.starts_with(['=', '!']) {
        true => vec![literal(operand)?],
        false => operand.strip_circumfix('{', '}')?.split(',').map(literal).collect::<Option<_>>()?,
    };
    requirement(key, Some(values), negated)
}

fn requirement(key: &str, values: Option<Vec<String>>, negated: bool) -> Option<Requirement> {
    ((1..=512).contains(&key.len()) && is_plain(key)).then(|| Requirement {
        key: key.into(),
        values,
        negated,
    })
}

fn literal(text: &str) -> Option<String> {
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| text.trim().strip_circumfix(quote, quote));
    unquoted.filter(|value| is_plain(value)).map(str::to_owned)
}

fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
}
