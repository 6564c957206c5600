"use strict";
// The run list, a run's timeline, and two runs side by side. The address after # holds all state.
// Recorded text is only ever appended as text nodes.
const readJson = (id, page = document) => JSON.parse(page.getElementById(id).textContent);
const timelines = new Map(readJson("timelines"));
const overview = document.getElementById("overview");
const detail = document.getElementById("detail");
const PAGE = 200;
let data = readJson("data");
let shownRoute = null;

function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== false && child !== ""));
  return node;
}

const address = (view, query) => `#${view}?${new URLSearchParams(query)}`;
const count = (value) => (value === null ? "–" : value.toLocaleString("en-US", { maximumFractionDigits: 1 }));
const words = (name) => (name || "").replaceAll("_", " ");
const tag = (text, kind = "") => el("span", { class: `tag ${kind}` }, text);
const label = (run, key) => (Object.hasOwn(run.labels, key) ? run.labels[key] : "");
const verdict = (resolved) => (resolved === null ? "ungraded" : resolved ? "resolved" : "unresolved");
const verdictTag = (resolved) => tag(verdict(resolved), resolved === null ? "" : resolved ? "good" : "bad");
const tokens = (run) => (run.lower_bound && run.tokens !== null ? "≥" : "") + count(run.tokens);
const collator = new Intl.Collator("en", { numeric: true });
const distinct = (values) => [...new Set(values)].sort(collator.compare);

function stallLinks(run) {
  return run.stalls.map(([kind, first, last]) =>
    el("a", { class: "tag stall", href: address("run", { name: run.run, call: first }) }, `${words(kind)} ${first}–${last}`));
}

function matches(run, query) {
  for (const [key, wanted] of query) {
    if (key.startsWith("l.") && label(run, key.slice(2)) !== wanted) return false;
    if (key === "verdict" && verdict(run.resolved) !== wanted) return false;
    if (key === "failure" && run.failure !== wanted) return false;
    if (key === "only" && !(wanted === "stalled" ? run.stalls : run.violations).length) return false;
    if (key === "q" && ![run.run, ...Object.values(run.labels)].join(" ").toLowerCase().includes(wanted.toLowerCase())) return false;
  }
  return true;
}

function runsView(query) {
  const keys = distinct(data.runs.flatMap((run) => Object.keys(run.labels)));
  const varying = keys.filter((key) => new Set(data.runs.map((run) => label(run, key))).size > 1);
  const results = el("div", {});
  const change = (key, value) => {
    if (value === null) query.delete(key);
    else query.set(key, value);
    history.replaceState(null, "", address("runs", query));
    shownRoute = location.hash;
    results.replaceChildren(...runsTable(query, varying, change));
  };
  const choice = (key, title, values, name = words) => {
    const options = query.has(key) && !values.includes(query.get(key)) ? [...values, query.get(key)] : values;
    const onchange = (event) => change(key, event.target.selectedIndex ? options[event.target.selectedIndex - 1] : null);
    return el("label", {}, title, el("select", { name: key, onchange }, el("option", {}, "any"),
      options.map((value) => el("option", { selected: query.get(key) === value }, name(value) || "(none)"))));
  };
  const oninput = (event) => change("q", event.target.value || null);
  results.append(...runsTable(query, varying, change));
  return [
    el("h1", {}, "Runs"),
    el("div", { class: "filters" },
      el("label", {}, "search", el("input", { type: "search", value: query.get("q") || "", oninput })),
      keys.filter((key) => varying.includes(key) || query.has(`l.${key}`))
        .map((key) => choice(`l.${key}`, key, distinct(data.runs.map((run) => label(run, key))), String)),
      choice("verdict", "verdict", ["resolved", "unresolved", "ungraded"]),
      choice("failure", "failure", distinct(data.runs.map((run) => run.failure).filter(Boolean))),
      choice("only", "only", ["stalled", "violations"])),
    results,
  ];
}

function runsTable(query, varying, change) {
  const numeric = (key, show = (run) => count(run[key])) => ({ key, value: (run) => run[key], show, kind: "number" });
  const chosen = data.runs.filter((run) => matches(run, query));
  const columns = [
    { key: "run", value: (run) => run.run, show: (run) => el("a", { href: address("run", { name: run.run }) }, run.run) },
    { key: "verdict", value: (run) => verdict(run.resolved), show: (run) => verdictTag(run.resolved) },
    { key: "stalls", value: (run) => run.stalls.length, show: (run) => stallLinks(run).slice(0, 2) },
    numeric("calls"), numeric("tokens", tokens), numeric("seconds"),
    { key: "ended", value: (run) => words(run.ended) },
    { key: "failure", value: (run) => words(run.failure) },
    { key: "violations", value: (run) => run.violations.map(words).join(", ") },
    ...varying.filter((key) => !query.has(`l.${key}`)).map((key) => ({ key: `l.${key}`, value: (run) => label(run, key) })),
  ].filter((column) => column.key === "run" || chosen.some((run) => column.value(run)));
  const sort = query.get("sort") || "run";
  const sign = sort.startsWith("-") ? -1 : 1;
  const by = columns.find((column) => column.key === sort.replace(/^-/, "")) || columns[0];
  chosen.sort((one, other) => {
    const [a, b] = [by.value(one), by.value(other)];
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  const most = Number(query.get("most")) || PAGE;
  const head = (column) => el("th", { class: column.kind || null, "aria-sort": column === by && (sign > 0 ? "ascending" : "descending") },
    el("button", { onclick: () => change("sort", sort === column.key ? `-${column.key}` : column.key) }, column.key.replace(/^l\./, "")));
  const row = (run) => el("tr", {}, columns.map((column) => el("td", { class: column.kind || null }, (column.show || column.value)(run))));
  return [
    el("p", { class: "caption" }, `${count(chosen.length)} of ${count(data.runs.length)} runs; ${count(chosen.filter((run) => run.resolved).length)} of these resolved.`),
    el("div", { class: "scroll" }, el("table", {}, el("thead", {}, el("tr", {}, columns.map(head))), el("tbody", {}, chosen.slice(0, most).map(row)))),
    chosen.length > most ? el("button", { onclick: () => change("most", most * 5) }, "Show more") : "",
  ];
}

async function timelineOf(name) {
  if (!data.live) return timelines.get(name);
  return fetch(`timeline?${new URLSearchParams({ name })}`).then((response) => response.json()).catch(() => null);
}

function callView(call, isChosen) {
  const stall = call.steps.find((step) => step.stall);
  const growth = call.growth === null ? "" : ` (${call.growth < 0 ? "" : "+"}${count(call.growth)})`;
  return el("li", { class: `call${stall ? " stalled" : ""}${isChosen ? " chosen" : ""}`, "data-call": call.call },
    el("div", { class: "head" },
      el("strong", {}, `Call ${call.call}`),
      call.role && call.role !== "main" && tag(call.role),
      call.outcome !== "complete" && tag(words(call.outcome), "bad"),
      stall ? tag(`stall: ${words(stall.stall)}`, "stall") : null,
      call.seams.map((seam) => tag(`seam: ${seam}`, "seam")),
      el("span", { class: "soft" }, `context ${count(call.context)}${growth} · output ${count(call.completion)}`)),
    call.said && el("p", { class: "said" }, call.said),
    call.error && el("pre", {}, call.error),
    call.steps.map((step) => [
      el("div", { class: "soft" }, [null, step.kind].includes(step.tool) ? `${step.kind} ` : `${step.kind}: ${step.tool} `, step.state && tag(step.state, "bad")),
      step.action && el("pre", { class: "action" }, step.action),
      step.result === null ? step.kind !== "finish" && el("div", { class: "soft" }, "No result reached the model.")
        : el("pre", {}, step.result || "(no output)"),
    ]));
}

function growthView(run, calls, peak, jump) {
  if (!peak || calls.length < 2) return null;
  return [
    el("h3", {}, "Context"),
    el("p", { class: "caption" }, `Prompt tokens of each call, from 0 to ${count(peak)}.`, run.stalls.length ? " Hatched calls are stalled." : ""),
    el("div", { class: "growth" }, calls.map((call) => el("a", {
      href: address("run", { name: run.run, call: call.call }),
      class: call.steps.some((step) => step.stall) && "stalled",
      style: `height: ${(100 * (call.context || 0)) / peak}%`,
      title: `Call ${call.call}: ${count(call.context)} tokens`,
      onclick: (event) => jump(event, call.call),
    }))),
  ];
}

function outcomeView(line) {
  const kind = (text) => (/^\+(?!\+\+)/.test(text) ? "added" : /^-(?!--)/.test(text) ? "removed" : null);
  return [
    line.events.length ? [el("h3", {}, "Also claimed by the harness"), el("pre", {}, line.events.join("\n"))] : null,
    line.answer && [el("h3", {}, "Answer"), el("pre", {}, line.answer)],
    el("h3", {}, "Patch"),
    line.patch ? el("pre", { class: "patch" }, line.patch.trimEnd().split("\n").map((text) => el("div", { class: kind(text) }, text || " ")))
      : el("p", { class: "soft" }, line.patch === null ? "None was stored." : "It is empty."),
    el("h3", {}, "Grade"),
    line.grades.length ? null : el("p", { class: "soft" }, "It has none."),
    line.grades.map((grade) => [
      el("p", {}, verdictTag(grade.resolved), `by ${grade.grader}`),
      grade.note && el("pre", {}, grade.note),
      grade.checks.map((check) => el("details", { open: !check.passed },
        el("summary", {}, tag(check.passed ? "passed" : "failed", check.passed ? "good" : "bad"), check.command),
        el("pre", {}, check.output || "(no output)"))),
    ]),
  ];
}

function runView(name, line, { call = null, peak = null, isAlone = false }) {
  const run = data.runs.find((each) => each.run === name);
  if (!run) return el("article", {}, el("h1", {}, "No such run"), el("p", {}, `This report has no run named ${name}.`));
  const others = data.runs.filter((each) => each !== run && label(each, "task") === label(run, "task"));
  const onchange = (event) => { location.hash = address("compare", { a: name, b: others[event.target.selectedIndex - 1].run }); };
  const unlike = (other) => ["harness", "model", "cell", "start"].map((key) => label(other, key) !== label(run, key) && label(other, key)).filter(Boolean);
  const jump = (event, number) => {
    event.preventDefault();
    article.querySelector(`[data-call="${number}"]`).scrollIntoView();
  };
  const article = el("article", { class: isAlone && "single" },
    el("h1", {}, name),
    el("div", {}, verdictTag(run.resolved), run.violations.map((each) => tag(words(each), "bad")), stallLinks(run)),
    el("div", {}, Object.entries(run.labels).map(([key, value]) => el("a", { class: "tag", href: address("runs", { [`l.${key}`]: value }) }, `${key}: ${value}`))),
    el("p", {}, `Calls: ${count(run.calls)}. Tokens: ${tokens(run)}. Ended: ${words(run.ended)}${line && line.why ? ` (${line.why})` : ""}.`,
      run.failure && ` Failure: ${words(run.failure)} (${run.failure_evidence}).`),
    isAlone && others.length > 0 && el("select", { "aria-label": "Read beside another run", onchange },
      el("option", {}, "Read beside another run of this task…"),
      others.map((each) => el("option", {}, `${each.run} (${[...unlike(each), verdict(each.resolved)].join(", ")})`))),
    line ? [
      growthView(run, line.calls, peak, jump),
      line.prompt && [el("h3", {}, "Prompt"), el("pre", {}, line.prompt)],
      el("h3", {}, "Timeline"),
      line.calls.length ? el("ol", { class: "calls" }, line.calls.map((each) => callView(each, each.call === call)))
        : el("p", { class: "soft" }, run.calls ? "Only its totals were imported." : "No call was recorded."),
      outcomeView(line),
    ] : el("p", {}, data.live ? "This run could not be read." : "This run's timeline did not fit in the file. `seamtap view` shows every run."));
  return article;
}

async function render() {
  const route = location.hash;
  const [view, text = ""] = route.slice(1).split(/\?(.*)/s);
  const query = new URLSearchParams(text);
  const names = view === "run" ? [query.get("name")] : view === "compare" ? [query.get("a"), query.get("b")] : [];
  const lines = await Promise.all(names.map(timelineOf));
  if (route !== location.hash) return;
  const peak = lines.flatMap((line) => (line ? line.calls : [])).reduce((most, call) => Math.max(most, call.context || 0), 0);
  const articles = names.map((name, place) => runView(name, lines[place], { peak, call: Number(query.get("call")), isAlone: view === "run" }));
  const parts = view === "runs" ? runsView(query) : view === "compare" ? [el("div", { class: "pair" }, articles)] : articles;
  detail.replaceChildren(...parts);
  detail.hidden = !parts.length;
  overview.hidden = !detail.hidden;
  if (route !== shownRoute) {
    const chosen = detail.querySelector(".chosen");
    if (chosen) chosen.scrollIntoView();
    else scrollTo(0, history.state ? history.state.top : 0);
  }
  shownRoute = route;
}

async function follow() {
  const status = document.getElementById("status");
  try {
    const version = await (await fetch("version")).text();
    // Redrawing would close a list that is being chosen from.
    if (version !== data.version && !document.activeElement.matches("select, input")) {
      const response = await fetch(".");
      if (!response.ok) throw new Error(await response.text());
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      data = readJson("data", page);
      overview.replaceChildren(...page.getElementById("overview").childNodes);
      await render();
    }
    status.textContent = `Live: ${count(data.runs.length)} runs`;
  } catch (error) {
    status.textContent = `Not following: ${error.message}`;
  }
  setTimeout(follow, 2000);
}

history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ top: scrollY }, ""), true); // so that Back returns to the same place
addEventListener("hashchange", render);
render();
if (data.live) follow();
