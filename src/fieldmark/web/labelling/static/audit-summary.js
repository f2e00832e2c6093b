// What the audit has shown so far, and what to do next.

import { call } from "./api.js";
import { toast } from "./dialogs.js";
import { $, changeDetector, chooseRate, el, fill, link, number, plural, rate, setText } from "./dom.js";
import { onStatus, status } from "./status.js";

const goal = $("#audit-error");
const resultChanged = changeDetector(), planChanged = changeDetector(), learnt = changeDetector();
let hasNudged = false, turn = 0;

export function showSummary() {
  if (status.audit) chooseRate(goal, status.audit.max_error ?? "");
  render();
}

function nextStep({ passed, hopeless, needed, max_error }) {
  if (passed) return ["That meets your goal. Train a model, and sort the photos.", link(".primary", "Finish", "finish")];
  if (hopeless) {
    return [`Too many guesses are wrong for a goal of ${rate(max_error)}. Label more photos and audit again.`,
      link(".primary", "Label more", "label")];
  }
  if (needed) return [`About ${plural(needed, "more answer")} should bring that down to ${rate(max_error)}.`];
  return ["More answers narrow the bound, and more labels make the model better."];
}

function render() {
  if ($("#audit").hidden) return;
  const { audit } = status, chosen = Number(goal.value) || null;
  if (resultChanged(audit)) {
    const [advice, action] = audit ? nextStep(audit) : [];
    fill($("#audit-result"), audit?.answered > 0 && [
      el("p.bound", {}, audit.sentence),
      el("p.muted", {}, `The model got ${number(audit.wrong)} of ${plural(audit.answered, "photo")} wrong. ${advice}`),
      action && el("div.row", {}, action),
    ]);
  }
  const isSame = audit?.answered > 0 && audit.max_error === chosen, isOver = audit?.passed || audit?.hopeless;
  setText($("#audit-start"), !isSame ? "Start" : isOver ? "Check more" : "Go on");
  $("#audit-start").classList.toggle("primary", !(isSame && isOver));
  const isDone = status.labelled + status.none === status.total;
  const needsPlan = chosen && !isDone && !(isSame && !audit.hopeless);
  if (!needsPlan) showAdvice(isDone ? "Every photo has its answer, so nothing is left to audit." : "", !isDone);
  if (!planChanged([needsPlan, chosen, status.step, status.is_fitting, status.is_encoding])) return;
  turn++;
  if (needsPlan) advise(chosen);
}

function showAdvice(text, canStart) {
  const caveat = status.is_encoding ? " An audit leaves out the photos that are not prepared yet." : "";
  setText($("#audit-advice"), (text + caveat).trim());
  $("#audit-start").disabled = !canStart;
}

async function advise(max_error) {
  const mine = turn, plan = await call("plan-audit", { max_error }).catch((error) => ({ error }));
  if (mine !== turn) return;
  let text = plan.error?.message ?? "The model is not sure enough of any photo yet. Label more first, or accept more wrong labels.";
  if (plan.answers) {
    text = `About ${plural(plan.answers, "answer")} would cover the ${plural(plan.accepted, "photo")} that the model is surest of.`;
    if (!plan.worthwhile) text += " Labelling more first will save you work.";
  }
  showAdvice(text, plan.error || plan.answers);
}

/** Say when an audit has become less work than labelling on. */
async function nudge() {
  if (!status || status.is_fitting || status.is_encoding || !learnt(status.step)) return;
  const max_error = Number(goal.value), isWanted = max_error && (!status.audit || status.audit.hopeless);
  const plan = isWanted && await call("plan-audit", { max_error }).catch(() => null);
  $("#audit-due").hidden = !plan?.worthwhile;
  if (!plan?.worthwhile || hasNudged || !$("#audit").hidden) return;
  hasNudged = true;
  toast(`Time for an audit: about ${plural(plan.answers, "answer")} could cover ${plural(plan.accepted, "photo")}.`);
}

goal.onchange = render;
onStatus(render);
onStatus(nudge);
