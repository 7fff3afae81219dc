'use strict';

// The same filter as Regent::Util::Printable, since JSON carries the exact text.
function printable(text) {
  const spelled = (control) => `<U+${control.codePointAt(0).toString(16).toUpperCase().padStart(4, '0')}>`;
  return text.replace(/[\t\n\r]/g, ' ').replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu, spelled);
}

// Everything from the server goes into the page as text nodes, never as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  const present = children.flat().filter((child) => child);
  node.append(...present.map((child) => (typeof child === 'string' ? printable(child) : child)));
  return node;
}

const faint = (text) => text && element('div', 'faint', text);
const titled = (title, state) => element('div', 'row', element('strong', '', title), element('span', 'state', state));
const localTime = (seconds) => new Date(seconds * 1000).toLocaleString();

function condition(cluster) {
  const state = cluster.monitor.state;
  if (state === 'failover') return ['bad', 'failing over'];
  if (state === 'switch') return ['warn', 'switching'];
  if (state === 'not running') return ['bad', 'not watched'];
  if (!cluster.primary_healthy) return ['bad', 'no writable primary'];
  if (state === 'standby') return [cluster.trouble ? 'warn' : 'good', 'standing by'];
  if (!cluster.ok) return ['warn', cluster.monitor.diagnosis ? cluster.monitor.diagnosis.name : 'cannot fail over'];
  return cluster.trouble ? ['warn', 'degraded'] : ['good', 'ok'];
}

function fleetCard(cluster, shown) {
  const [tone, word] = condition(cluster);
  const card = element('a', `card ${tone}`, titled(cluster.cluster, word), faint(cluster.trouble || cluster.primary));
  card.href = `#${encodeURIComponent(cluster.cluster)}`;
  if (cluster === shown) card.setAttribute('aria-current', 'true');
  return card;
}

function tree(cluster) {
  const drawn = new Set();
  const branch = (server) => {
    if (drawn.has(server)) return null;
    drawn.add(server);
    const isWell = server.state === (server.role === 'primary' ? 'writable' : 'replicating');
    const tone = isWell ? 'good' : server.role === 'primary' || server.state === 'down' ? 'bad' : 'warn';
    const facts = [server.role, server.lag !== null && `lag ${server.lag} s`, server.position,
      server.semisync && server.semisync !== 'off' && `semi-sync ${server.semisync}`];
    const card = element('div', `card ${tone}`, titled(server.id, server.state),
      faint(facts.filter(Boolean).join(' · ')), faint([...server.notes, server.error].filter(Boolean).join(' · ')));
    return element('li', '', card, element('ul', '', cluster.servers.filter((other) => other.source === server.id).map(branch)));
  };
  const roots = [(server) => server.role === 'primary', (server) => !server.source, () => true];
  return element('ul', 'tree', roots.flatMap((isRoot) => cluster.servers.filter(isRoot).map(branch)));
}

function readiness(cluster) {
  const { state, step, diagnosis, leader } = cluster.monitor;
  const line = (tone, text) => element('p', `state ${tone}`, text);
  if (step && state !== 'watching') return [line('warn', `A ${state} is in progress, at step ${step}.`)];
  return [
    diagnosis && line('bad', `The primary is ${diagnosis.name}: ${diagnosis.reason}.`),
    cluster.blockers.length ? cluster.blockers.map((blocker) => line('bad', `No: ${blocker.text}.`))
      : line('good', `Yes, to ${cluster.candidate}.`),
    (cluster.warnings || []).map((warning) => line('warn', `Warning: ${warning.text}.`)),
    cluster.host_loss_blockers.map((blocker) => line('warn', `Not if the primary's host is lost: ${blocker.text}.`)),
    state === 'standby' && faint(`This manager stands by${leader ? ` for ${leader}` : ''}.`),
    cluster.schedule && faint(`A switch is scheduled for ${localTime(cluster.schedule.at)}.`),
  ].flat();
}

function timelineStep(step, total) {
  const bar = element('span', 'bar');
  bar.style.marginLeft = `${Math.min(99, 100 * step.at / total)}%`;
  bar.style.width = `${100 * step.seconds / total}%`;
  return element('div', 'step', element('span', '', step.step), element('span', 'track', bar),
    element('span', 'time', `${(1000 * step.seconds).toFixed(1)} ms`), element('span', 'faint', step.text));
}

const unfolded = new Map();

function operation(record, index) {
  const tone = record.exit === 0 ? 'good' : record.exit === 20 ? 'bad' : 'warn';
  const what = record.opened ? `${record.primary} → ${record.winner}` : record.server || record.primary;
  const verdict = record.verdict;
  const details = element('details', `card ${tone}`,
    element('summary', '', element('strong', '', `${record.kind} `), `${what} `,
      element('span', 'state', verdict ? `${record.outcome}, ${verdict.name}` : record.outcome),
      faint(`${localTime(record.started)} · took ${record.seconds.toFixed(3)} s`)),
    record.timeline.map((step) => timelineStep(step, record.seconds || 1)),
    faint(verdict && `Verdict: ${verdict.reason}.`),
    [...record.notes, record.error].map((note) => note && element('p', 'state', note)));
  details.open = unfolded.get(record.id) ?? index === 0;
  details.firstChild.addEventListener('click', () => unfolded.set(record.id, !details.open));
  return details;
}

function clusterView(cluster, operations) {
  const [tone, word] = condition(cluster);
  return [
    element('h2', `row ${tone}`, cluster.cluster, element('span', 'state', word)),
    element('h3', '', 'Could it fail over now?'), ...readiness(cluster),
    element('h3', '', 'Replication'), tree(cluster),
    element('h3', '', 'Past operations'),
    ...(operations.length ? operations.reverse().map(operation) : [faint('None.')]),
  ].filter(Boolean);
}

// Untouched nodes keep the reader's selection and focus.
function show(id, nodes) {
  const place = document.getElementById(id);
  const fresh = element('div', '', nodes);
  if (fresh.innerHTML !== place.innerHTML) place.replaceChildren(...fresh.childNodes);
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(6000) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

let lastAnswer;

async function refresh() {
  const stale = document.getElementById('stale');
  try {
    const { clusters } = await get('api/clusters');
    const chosen = clusters.find((cluster) => `#${encodeURIComponent(cluster.cluster)}` === location.hash);
    const shown = chosen || clusters[0];
    const history = shown && await get(`api/clusters/${encodeURIComponent(shown.cluster)}/history`).catch(() => null);
    const troubled = clusters.filter((cluster) => condition(cluster)[0] !== 'good').length;
    document.title = troubled ? `(${troubled}) Regent` : 'Regent';
    document.body.classList.toggle('chosen', Boolean(chosen));
    show('summary', [element('span', `state ${troubled ? 'bad' : 'good'}`,
      troubled ? `Needs attention: ${troubled} of ${clusters.length}` : `All well: ${clusters.length} of ${clusters.length}`)]);
    show('fleet', clusters.map((cluster) => fleetCard(cluster, shown)));
    show('cluster', shown ? clusterView(shown, history ? history.operations : []) : []);
    lastAnswer = new Date();
    stale.hidden = true;
  } catch (error) {
    stale.textContent = `Regent does not answer.${lastAnswer ? ` This is how things stood at ${lastAnswer.toLocaleTimeString()}.` : ''}`;
    stale.hidden = false;
  }
}

window.addEventListener('hashchange', () => refresh().then(() => window.scrollTo(0, 0)));
(async function repeat() {
  await refresh();
  setTimeout(repeat, 1000);
})();
