#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The page, in a real browser. With PICTURES, a directory, it is also photographed.

use lib 't/lib';
use Mojo::Util 'url_escape';
use Test::More;
use Regent::Test;
use Regent::Test::Browser;
use Regent::Test::Case qw(await_rounds lose_host);
use Regent::Test::Fleet;
use Regent::Test::Util 'program';

needs('chromium', program('chromium'));

my $marked  = '<img src=x onerror=alert(1)>"&';
my $fleet   = Regent::Test::Fleet->new;
my $shop    = $fleet->add('shop', size => 3, settings => { max_lag => 1, max_loss => 1 });
my $odd     = $fleet->add($marked);
my $service = $fleet->start;
my $browser = Regent::Test::Browser->new(zone => 'Asia/Kolkata');
my ($primary, $second, $third) = $shop->databases;

sub visit ($fragment) { return $browser->visit($fleet->url("/#$fragment")) }

sub shows ($selector, $pattern, $name) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    return ok(eval { $browser->await_text($selector, $pattern) }, $name) || diag $@;
}

sub await_refreshes ($count) {
    my $refreshes = sub { $browser->evaluate('latestTurn') };
    my $goal      = $refreshes->() + $count + 1;
    return wait_until "the page is refreshed $count times", sub { $refreshes->() >= $goal };
}

sub photograph ($name) {
    my $directory = $ENV{PICTURES} // return;
    for my $width (390, 1280) {
        $browser->resize($width)->photograph("$directory/$name-$width-$_.png", $_) for qw(dark light);
    }
    return;
}

subtest 'a replica in trouble stands out, with the reason' => sub {
    visit('shop');
    shows '#summary .ok', qr/All well: 2 of 2/,             'all is well at first';
    shows '.safeguards',  qr/binlog is read after a crash/, 'with the safeguards in force';

    my $lock = $third->session;
    $lock->do('LOCK TABLES app.writes READ');
    insert_rows($primary, 1);
    shows '.tree .warning',                qr/\Q$third\E .*is [\d.]+ s behind/, 'one that lags';
    shows '#fleet a:first-child:not(.ok)', qr/\Ashop/,                          'which brings its cluster to the top';
    $lock->disconnect;

    $third->sql('SET GLOBAL read_only = 0');
    shows '.tree .warning', qr/\Q$third\E .*is a writable replica/, 'one that is writable';
    $third->sql('SET GLOBAL read_only = 1', 'SET gtid_domain_id = 7', 'CREATE DATABASE stray');
    shows '.tree .warning', qr/\Q$third\E .*transactions that the primary lacks: 'regent repair/,
        'one with an errant transaction';
    is $shop->regent('repair', '--errant', '--yes')->exit_code, 0, 'which is repaired';
};

subtest 'a pause, a drain and a scheduled switch say who, why and when' => sub {
    my $time = qr/\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC\+05:30/;
    $shop->regent('drain',  $third,  '--yes', '--reason', 'new disk');
    $shop->regent('switch', '--yes', '--at',  '+2h',      '--reason', 'kernel update');
    $shop->regent('pause',  '--for', '1h',    '--reason', 'network work');
    shows '.hold', qr/Paused: network work by \S+\@\S+ . since $time . until $time Ended by regent resume/, 'the pause';
    shows '.hold', qr/Drained \Q$third\E: new disk by .* until somebody ends it/,                           'the drain';
    shows '.hold', qr/Scheduled switch: kernel update by \S+\@\S+ . at $time/, 'the switch';
    is $browser->evaluate('timeText(0)'), '1970-01-01 05:30:00 UTC+05:30', 'in the zone that it names';
    photograph('holds');
    $shop->regent(@$_) for ['resume'], ['switch', '--cancel'], ['undrain', $third, '--yes'];
};

subtest 'a selection and the focus outlast the updates' => sub {
    my $writer = $shop->writer(1, pause => 0.05);
    shows '#summary .ok', qr/All well/, 'all is well again';
    $browser->press_tab->press_tab->evaluate('window.focused = document.activeElement; null');
    my $selected =
        $browser->evaluate(q{getSelection().selectAllChildren(document.querySelector('.tree')); `${getSelection()}`});
    await_rounds($primary, 2);
    await_refreshes(2);
    is $browser->evaluate('`${getSelection()}`'), $selected, 'the selection';
    ok $browser->evaluate(q{focused === document.activeElement && focused.matches('nav a')}), 'the focus';
    $browser->evaluate('getSelection().empty()');
    await_refreshes(1);
    isnt $browser->evaluate(q{document.querySelector('.tree').innerText}) =~ s/\s+//gr, $selected =~ s/\s+//gr,
        'and then the figures move on';
};

subtest 'a refusal shows its reason and the next command; a loss, its size' => sub {
    $shop->await_replicas($primary, $second, $third);
    $_->sql('STOP SLAVE IO_THREAD') for $second, $third;
    insert_rows($primary, 7);
    await_rounds($primary, 4);
    lose_host($primary);
    shows '.judgement.critical', qr/would be lost .*Next: regent failover --accept-loss Runbook: max_loss/,
        'the refusal';
    shows '.judgement', qr/crashed: it refuses connections/, 'the diagnosis';
    photograph('refusal');

    is $shop->regent('failover', '--yes', '--accept-loss')->exit_code, 10, 'a failover with a loss';
    shows '.loss strong', qr/\AWrites were lost: at least 7 transactions\z/, 'the loss';
    my $size = q{(node) => parseFloat(getComputedStyle(node).fontSize)};
    is $browser->evaluate(
        qq{[...document.querySelectorAll('body *')].sort((a, b) => ($size)(b) - ($size)(a))[0].parentNode.className}),
        'loss', 'in the largest letters of the page';
    shows '#fleet a:first-child.critical', qr/\Ashop writes were lost/, 'and first in the list';
    like $shop->regent('status')->stdout, qr/^Reason: +a failover lost at least 7 transactions/m,
        'status says the same';
    photograph('loss');
};

subtest 'the timeline can be read at every width' => sub {
    for my $width (360, 740, 780, 850, 1000, 1280) {
        my @widths =
            $browser->resize($width)
            ->evaluate(
            q{[...document.querySelectorAll('details[open] .step > .faint')].map((node) => node.offsetWidth)})->@*;
        ok @widths > 5 && !grep({ $_ < 250 } @widths), "each step's text has room at $width px";
        ok $browser->evaluate('document.documentElement.scrollWidth <= innerWidth'), 'and nothing sticks out';
    }
};

subtest 'links' => sub {
    my ($repair) = $shop->history('repair');
    visit("shop/$repair->{id}");
    shows '[data-key="Linked operation"] details[open]', qr/\Arepair .*\Q$repair->{id}\E/, 'to a past operation';
    visit('shop/20200101-000000.000');
    shows 'main', qr/Not found: there is no operation 20200101/, 'to one that never was';
    visit('nowhere');
    shows 'main', qr/\ANot found There is no cluster .nowhere. here\.\z/, 'to an unknown cluster';
};

subtest 'text from outside stays text' => sub {
    my ($source, $replica) = $odd->databases;
    $source->sql('CREATE TABLE app.names (name VARCHAR(20) PRIMARY KEY)');
    $odd->await_replicas($source, $replica);
    $replica->local_sql(q{INSERT INTO app.names VALUES ('<script>x')});
    $source->sql(q{INSERT INTO app.names VALUES ('<script>x')});
    visit(url_escape($marked));
    shows 'h2',             qr/\Q$marked/,   'a name with markup';
    shows '.tree ul .card', qr/'<script>x'/, 'an SQL error';
    is $browser->evaluate(q{document.querySelectorAll('img, main script').length}), 0, 'no element came of them';
    is_deeply $browser->evaluate(
        q{performance.getEntriesByType('resource').filter((one) => !one.name.startsWith(location.origin))}), [],
        'nothing is loaded from outside';
};

subtest 'a history that is unavailable says so' => sub {
    my $past = '[data-key="Past operations"]';
    shows $past, qr/None/, 'there is none at first';
    my $damaged = $odd->state_dir->child('history-20200101-000000.000.json');
    $damaged->spew('{');
    shows $past, qr/\A(?!.*None).*cannot be read: .*history-20200101/, 'a damaged record';
    $odd->state_dir->move($odd->state_dir . '.away');
    shows $past, qr/\A(?!.*None).*The history is unavailable/, 'a directory that is gone';
};

subtest 'without the service, nothing looks healthy' => sub {
    visit('shop');
    shows '.tree .ok', qr/\Q$second/, 'something does now';
    my $green = $browser->evaluate(q{getComputedStyle(document.querySelector('.tree .ok')).borderLeftColor});
    $service->stop;
    shows '#summary .critical', qr/does not answer/,                   'the header says so';
    shows '#stale',             qr/how things stood at .* UTC\+05:30/, 'with the time of the last answer';
    my $colours =
        q{[...document.querySelectorAll('body *')].map((node) => getComputedStyle(node)).flatMap((style) => [style.color, style.borderLeftColor])};
    is scalar(grep { $_ eq $green } $browser->evaluate($colours)->@*), 0, 'and nothing is green';
    photograph('stale');
};

done_testing;
