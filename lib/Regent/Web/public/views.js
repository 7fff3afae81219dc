'use strict';

// What the page shows. It judges nothing: levels, states and reasons are those of `regent status`.

const HOLD_TITLES = { pause: 'Paused', cooldown: 'Cooling down', drain: 'Drained', roll: 'Rolling restart' };
const OUTCOME_LEVELS = { done: 'ok', failed: 'critical', interrupted: 'critical' };

const faint = (text) => text && element('div', 'faint', text);
const titled = (title, state) => element('div', 'row', element('strong', '', title), element('span', 'state', state));
const sentence = (text) => `${/^(?:[a-z]+|semi-sync) /.test(text) ? text[0].toUpperCase() + text.slice(1) : text}${/[.!?]$/.test(text) ? '' : '.'}`;
const joined = (facts) => facts.filter(Boolean).join(' · ');
const linkTo = (...parts) => `#${parts.map(encodeURIComponent).join('/')}`;

function section(title, ...content) {
  const present = content.flat(Infinity).filter(Boolean);
  return present.length > 0 && keyed(title, element('section', '', element('h3', '', title), present));
}

// In the reader's own zone, which it names.
function timeText(seconds) {
  const offset = -new Date(seconds * 1000).getTimezoneOffset();
  const local = new Date((seconds + 60 * offset) * 1000).toISOString().slice(0, 19).replace('T', ' ');
  const clock = new Date(Math.abs(offset) * 60000).toISOString().slice(11, 16);
  return `${local} UTC${offset ? `${offset < 0 ? '-' : '+'}${clock}` : ''}`;
}

function fleetCard(cluster, isShown) {
  const { level, state, reason } = cluster.summary;
  const card = element('a', `card ${level}`, titled(cluster.cluster, state), level !== 'ok' && element('div', 'faint brief', reason));
  return keyed(cluster.cluster, withAttributes(card, { href: linkTo(cluster.cluster), 'aria-current': isShown && 'true' }));
}

function lossBanner({ loss, cluster }) {
  if (!loss) return null;
  return keyed('loss', element('div', 'loss',
    element('strong', '', `Writes were lost: ${loss.size ?? 'how many is not known'}`),
    element('p', '', sentence(loss.reason)),
    element('p', '', withAttributes(element('a', 'link', `The failover of ${timeText(loss.at)}`), { href: linkTo(cluster, loss.operation) }),
      '. Once it has been dealt with: ', element('code', '', 'regent resume'))));
}

function judgement({ summary, monitor }) {
  const { operation, diagnosis } = monitor;
  return keyed('judgement', element('div', `card judgement ${summary.level}`,
    element('p', 'reason', sentence(summary.reason)),
    diagnosis && !summary.reason.includes(diagnosis.reason) && keyed('diagnosis', faint(`The primary: ${diagnosis.name}: ${diagnosis.reason}.`)),
    operation && keyed('operation', faint(`The ${operation.kind} has been at step ${operation.step} for ${operation.seconds} s, and waits for ${operation.waits_for}.`)),
    summary.next && keyed('next', element('p', 'next', 'Next: ', element('code', '', summary.next))),
    summary.runbook && keyed('runbook', faint(`Runbook: ${summary.runbook}`))));
}

function readiness(cluster) {
  const line = (level, lead, { text, code }) => keyed(`${lead} ${code}`,
    element('p', `line ${level}`, element('span', 'state', `${lead}: `), sentence(text), element('span', 'faint', ` Runbook: ${code}`)));
  const others = (list) => (list ?? []).filter((item) => !cluster.summary.reason.includes(item.text));
  return [
    others(cluster.blockers).map((blocker) => line('warning', 'Not ready', blocker)),
    cluster.host_loss_blockers.map((blocker) => line('notice', 'Not if the host is lost', blocker)),
    others(cluster.warnings).map((warning) => line('notice', 'Warning', warning)),
  ];
}

function holdCard(title, facts, reason, lift) {
  return keyed(title, element('div', 'card notice hold', element('strong', '', title), reason && `: ${reason}`,
    faint(joined(facts)), element('div', 'faint', 'Ended by ', element('code', '', lift))));
}

function holds({ holds: list, schedule }) {
  const facts = (hold) => [hold.by && `by ${hold.by}`, hold.since && `since ${timeText(hold.since)}`,
    hold.until ? `until ${timeText(hold.until)}` : 'until somebody ends it'];
  return [
    list.map((hold) => holdCard([HOLD_TITLES[hold.kind], hold.server].filter(Boolean).join(' '), facts(hold), hold.reason, hold.lift)),
    schedule && holdCard(`Scheduled switch${schedule.to ? ` to ${schedule.to}` : ''}`,
      [schedule.by && `by ${schedule.by}`, `at ${timeText(schedule.at)}`], schedule.reason, 'regent switch --cancel'),
  ];
}

function serverCard(server) {
  const level = server.drained ? 'idle' : !server.trouble ? 'ok' : server.role === 'primary' ? 'critical' : 'warning';
  const figures = [server.lag !== null && `lag ${server.lag} s`, server.position];
  const notes = [...server.notes, server.error].filter((note) => note && note !== 'drained' && !server.trouble?.includes(note));
  return element('div', `card ${level}`, titled(server.id, server.drained ? `drained, ${server.state}` : server.state),
    server.trouble && keyed('trouble', element('div', 'state', sentence(`it ${server.trouble}`))),
    keyed('facts', element('div', 'faint',
      joined([server.section, server.role, server.semisync && server.semisync !== 'off' && `semi-sync: ${server.semisync_text}`]),
      figures.filter(Boolean).map((figure) => [' · ', element('span', 'moving', figure)]))),
    keyed('notes', faint(joined(notes))));
}

function tree(cluster) {
  const drawn = new Set();
  const branch = (server) => {
    if (drawn.has(server)) return null;
    drawn.add(server);
    const followers = cluster.servers.filter((other) => other.source === server.id);
    return keyed(server.id, element('li', '', serverCard(server), element('ul', '', followers.map(branch))));
  };
  const roots = [(server) => server.role === 'primary', (server) => !server.source, () => true];
  return cluster.servers.length > 0 && element('ul', 'tree', roots.map((isRoot) => cluster.servers.filter(isRoot).map(branch)));
}

function safeguards({ guarantees, servers }) {
  const texts = Object.values(guarantees ?? {});
  if (!texts.length) return servers.length > 0 && faint('None is in force.');
  return element('ul', 'safeguards', texts.map((text) => element('li', '', sentence(text))));
}

function proxyCard(proxy) {
  const level = { ok: 'ok', down: 'notice' }[proxy.state] ?? 'warning';
  return keyed(proxy.address, element('div', `card ${level}`, titled(`${proxy.kind} at ${proxy.address}`, proxy.state), faint(proxy.text)));
}

function timelineStep(step, total) {
  const bar = element('span', 'bar');
  bar.style.marginLeft = `${Math.min(99, 100 * step.at / total)}%`;
  bar.style.width = `${100 * step.seconds / total}%`;
  return element('div', 'step', element('span', '', step.step), element('span', 'track', bar),
    element('span', 'time', `${(1000 * step.seconds).toFixed(1)} ms`), element('span', 'faint', step.text));
}

function operationLevel({ verdict, outcome }) {
  if (verdict?.name === 'lost') return 'critical';
  return verdict?.name === 'unknown' ? 'warning' : OUTCOME_LEVELS[outcome] ?? 'warning';
}

function outcomeText({ verdict, outcome, rewound }) {
  if (verdict?.name === 'lost') return `WRITES WERE LOST${verdict.size ? `: ${verdict.size}` : ''}`;
  if (verdict?.name === 'unknown') return `${outcome}; a loss cannot be ruled out`;
  return [outcome, verdict?.name, rewound && `rewound by ${rewound.transactions}`].filter(Boolean).join(', ');
}

function operationCard(clusterName, record, isOpen) {
  const what = record.opened ? `${record.primary} → ${record.winner}` : record.server || record.primary;
  const details = element('details', `card ${operationLevel(record)}`,
    element('summary', '', element('strong', '', `${record.kind} `), what && `${what} `, element('span', 'state', outcomeText(record)),
      faint(`${timeText(record.started)} · took ${record.seconds.toFixed(3)} s`)),
    record.verdict && element('p', '', sentence(record.verdict.reason)),
    [...record.notes, record.error].map((note) => note && element('p', 'state', sentence(note))),
    record.rewound && faint(`The transactions that were taken back are kept in ${record.rewound.kept}.`),
    element('div', 'timeline', record.timeline.map((step) => timelineStep(step, record.seconds || 1))),
    withAttributes(element('a', 'link faint', record.id), { href: linkTo(clusterName, record.id) }));
  details.open = isOpen;
  return keyed(record.id, details);
}

const notice = (key, text) => keyed(key, element('p', 'line warning state', text));

// `past` has `operations` and `unreadable`, or an `error`.
function pastOperations(clusterName, past) {
  if (past.error) return notice('unavailable', `The history is unavailable: ${past.error}.`);
  const cards = [...past.operations].reverse().map((record, index) => operationCard(clusterName, record, index === 0));
  const gaps = past.unreadable.map(({ id, text }) => notice(id, sentence(`a record cannot be read: ${text}`)));
  return gaps.length || cards.length ? [gaps, cards] : faint('None.');
}

// `linked` has the `operation`, or an `error`.
function linkedOperation(clusterName, id, linked) {
  if (linked.operation) return operationCard(clusterName, linked.operation, true);
  return notice('unlinked', linked.status === 404 ? `Not found: there is no operation ${id}.` : `It is unavailable: ${linked.error}.`);
}

function clusterView(cluster, past, operationId, linked) {
  const { level, state } = cluster.summary;
  return keyed(cluster.cluster, element('article', '',
    element('h2', `row ${level}`, cluster.cluster, element('span', 'state', state)),
    lossBanner(cluster),
    cluster.summary.runbook !== 'lost' && judgement(cluster),
    section('Linked operation', operationId && linkedOperation(cluster.cluster, operationId, linked)),
    section('In the way', readiness(cluster)),
    section('Holds and plans', holds(cluster)),
    section('Servers', tree(cluster)),
    section('Proxies', (cluster.proxies ?? []).map(proxyCard)),
    section('Safeguards', safeguards(cluster)),
    section('Past operations', pastOperations(cluster.cluster, past))));
}

const unknownCluster = (name) => [element('h2', '', 'Not found'), element('p', '', `There is no cluster “${name}” here.`)];
