'use strict';

// Asks Regent every second, and shows what the address names: #CLUSTER, or #CLUSTER/OPERATION.

const ANSWER_MILLISECONDS = 5000;

// Resolves to the answer, or to { error, status }.
async function get(...path) {
  try {
    const response = await fetch(['api', ...path].map(encodeURIComponent).join('/'), { signal: AbortSignal.timeout(ANSWER_MILLISECONDS) });
    const answer = await response.json();
    return response.ok ? answer : { error: answer.error ?? response.statusText, status: response.status };
  } catch (error) {
    return { error: 'Regent does not answer' };
  }
}

function addressed() {
  const parts = location.hash.slice(1).split('/');
  try {
    return parts.map(decodeURIComponent);
  } catch (error) {
    return parts;
  }
}

function showHeader(level, text, titlePrefix) {
  document.title = titlePrefix ? `(${titlePrefix}) Regent` : 'Regent';
  show('summary', element('span', `state ${level}`, text));
}

// The clusters come with the worst first.
function showFleet(clusters, shown) {
  const troubled = clusters.filter((cluster) => cluster.summary.level !== 'ok').length;
  if (!clusters.length) showHeader('warning', 'No cluster is configured', '!');
  else if (troubled) showHeader(clusters[0].summary.level, `Needs attention: ${troubled} of ${clusters.length}`, troubled);
  else showHeader('ok', `All well: ${clusters.length} of ${clusters.length}`);
  show('fleet', clusters.map((cluster) => fleetCard(cluster, cluster === shown)));
}

let answeredAt;

function showStaleness(isStale) {
  const banner = document.getElementById('stale');
  banner.hidden = !isStale;
  document.body.classList.toggle('stale', isStale);
  if (!isStale) return;
  showHeader('critical', 'Regent does not answer', '?');
  show('stale', ['Nothing on this page is current, and no failover may be possible.',
    answeredAt && ` This is how things stood at ${timeText(answeredAt)}.`]);
}

let latestTurn = 0;

// An answer that has been overtaken, as when a link is followed, is dropped.
async function refresh() {
  const turn = ++latestTurn;
  const [name, operationId] = addressed();
  const { clusters } = await get('clusters');
  const shown = name ? clusters?.find((cluster) => cluster.cluster === name) : clusters?.[0];
  const history = shown && ['clusters', shown.cluster, 'history'];
  const [past, linked] = await Promise.all([history && get(...history), history && operationId && get(...history, operationId)]);
  if (turn !== latestTurn) return;
  showStaleness(!clusters);
  if (!clusters) return;
  answeredAt = Date.now() / 1000;
  document.body.classList.toggle('chosen', Boolean(name));
  showFleet(clusters, shown);
  show('cluster', shown ? clusterView(shown, past, operationId, linked) : name && unknownCluster(name));
}

const refreshOrWarn = () => refresh().catch(() => showStaleness(true));

window.addEventListener('hashchange', () => refreshOrWarn().then(() => window.scrollTo(0, 0)));
(async function repeat() {
  await refreshOrWarn();
  setTimeout(repeat, 1000);
})();
