-- Each metric is the mean, over its parts, of sum(numerator) / sum(denominator). These macros say what
-- a trial adds to those sums. They are linear, so they serve single trials and totals alike.

create macro term(metric, part, numerator, denominator) as
    {'metric': metric, 'part': part, 'numerator': numerator::double, 'denominator': denominator::double};

create macro trial_terms(n, score, tokens, cost_usd, calls) as [
    term('accuracy', '', score, n),
    term('tokens', '', tokens, n),
    term('cost_usd', '', cost_usd, n),
    term('calls', '', calls, n)
];

create macro cost_metrics() as ['tokens', 'cost_usd', 'calls', 'latency_p50_s', 'latency_p95_s'];

create macro ratio_terms(prefix, suffix, part, hits, false_alarms, misses) as [
    term(prefix || 'precision' || suffix, part, hits, hits + false_alarms),
    term(prefix || 'recall' || suffix, part, hits, hits + misses),
    term(prefix || 'f1' || suffix, part, hits, hits + (false_alarms + misses) / 2)
];

-- Macro averages run over the labels that are right for some sample of the split, so that every
-- candidate is averaged over the same ones.
create macro label_terms(name, is_target, hits, false_alarms, misses) as list_concat(
    ratio_terms('micro_', '', '', hits, false_alarms, misses),
    case when is_target then list_concat(
        ratio_terms('macro_', '', name, hits, false_alarms, misses),
        ratio_terms('', ':' || name, '', hits, false_alarms, misses)
    ) end
);

-- One end of Wilson's 95% interval: z is -1.96 for the lower and 1.96 for the upper.
create macro wilson(p, n, z) as case when p between 0 and 1 then
    -- Rounded as scores are, so that the interval of a score of 1 ends at 1.
    round(greatest(0, (p + z * z / (2 * n) + z * sqrt(p * (1 - p) / n + z * z / (4 * n * n))) / (1 + z * z / n)), 12)
end;

-- A constant for the planner, so that metrics of plain sums skip computing those of each label and of the scorer.
create macro may_use(family, wanted) as family = 'trial' or not list_has_all(list_append(cost_metrics(), 'accuracy'), wanted);

create macro objective_may_use(family) as
    may_use(family, list_append([stated.metric for stated in objective_constraints()], objective_metric()));

create macro out_of_bounds(value, at_least, at_most) as
    coalesce(value < at_least - 1e-9, false) or coalesce(value > at_most + 1e-9, false);

-- The start of a text, marked if there is more.
create macro shortened(text, chars) as if(length(text) > chars, left(text, chars - 1) || '…', text);

-- What tells an input from others in a list. Chats begin alike, so of a chat that is the user's last turn.
create macro gist(input) as
    shortened(regexp_replace(input, '(?s)^(?:system|developer|user|assistant): .*\nuser: ', '… '), 300);

-- An error without its quotations and numbers.
create macro error_wording(error) as
    left(regexp_replace(regexp_replace(error, '\B''.*?''\B|".*?"', '…', 'g'), '(\B-)?\b\d[\w.]*', 'N', 'g'), 160);

-- The cosine at which two wordings are alike, in `wording_groups`. `benchmarks/groups.py` chose both.
create macro alike_from(source) as case when source = 'error' then 0.8 else 0.35 end;

-- With ASCII in place of its full-width forms, which Chinese and Japanese keyboards type.
create macro narrowed(text) as case when regexp_matches(text, '[\x{FF01}-\x{FF5E}]') then translate(
    text, array_to_string([chr((code + 65248)::int) for code in range(33, 127)], ''),
    array_to_string([chr(code::int) for code in range(33, 127)], '')
) else text end;

-- A text as a search for words compares it: in one letter case and Unicode form, with single spaces.
-- Going through capitals joins the small letters that share one, such as Greek's two sigmas.
create macro search_form(text) as
    replace(lower(upper(nfc_normalize(regexp_replace(narrowed(text), '[\s\pZ\x00]{2,}|[^\S ]|[^\PZ ]|\x00', ' ', 'g')))), 'ß', 'ss');
