#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use DBI;
use IO::Select;
use Test::More;
use Regent::Test;

sub waiting_on ($database) {
    return $database->value(q{SELECT COUNT(*) FROM information_schema.processlist WHERE state LIKE 'Waiting for%lock'});
}

sub is_as_before ($box, $switch, $reason) {
    my ($primary, @replicas) = $box->databases;
    is $switch->exit_code, 1, 'the switch exits 1';
    like $switch->output, $reason, 'and says why';
    is waiting_on($primary), 0, 'no statement is left waiting';
    $primary->session('boss', 'app')
        ->do('INSERT INTO app.writes SELECT COALESCE(MIN(id), 0) - 1000, NULL FROM app.writes');
    ok $primary->is_writable, 'the primary is writable, for a privileged account too';
    return;
}

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: what holds a switch up, and undoing it" => sub {
        my $box = sandbox(software => $software, gtid => 1, settings => { switch_timeout => 1 });
        my ($primary, $candidate, $other) = $box->databases;
        $primary->sql('CREATE TABLE app.other (id INT PRIMARY KEY)', 'INSERT INTO app.other VALUES (1)');
        my $writer = $box->writer(2, pause => 0.02);
        my $client = $primary->session('app', 'app');

        $client->do('LOCK TABLES app.other WRITE');
        is_as_before($box, $box->regent('switch', '--yes', '--wait', '0.3'), qr/held up by:\s+lock on app\.other/);
        $client->do('UNLOCK TABLES');

        # A statement that starts after the checks, so that the block has to wait behind it.
        my $switch = $box->start_regent('switch', '--yes', { fault => 'STOP,prepare' });
        wait_until 'the checks are over', sub { $switch->is_frozen };
        $client->do('UPDATE app.other SET id = 2 WHERE SLEEP(600) = 0', { async => 1 });
        wait_until 'it runs',
            sub { $primary->value(q{SELECT COUNT(*) FROM information_schema.processlist WHERE state = 'User sleep'}) };
        is_as_before($box, $switch->signal('CONT'), qr/running writes did not finish within switch_timeout/);
        $writer->await_acks(3, $primary);
        like $box->regent('check')->stdout,
            qr/a switch would wait for long write: session \d+, app from localhost, \d+ s: UPDATE app\.other/,
            'check shows it';
        $primary->dbh->do("KILL $client->{mysql_thread_id}");
        ok !eval { $client->mysql_async_result }, 'the long statement is ended';

        $switch = $box->start_regent('switch', '--yes', { fault => 'STOP,prepare' });
        wait_until 'the checks are over', sub { $switch->is_frozen };
        my $brake = $candidate->session;
        $brake->do('LOCK TABLES app.other READ');
        $primary->sql('INSERT INTO app.other VALUES (3)');
        is_as_before($box, $switch->signal('CONT'), qr/did not catch up within switch_timeout/);
        like $box->regent('switch', '--yes', '--wait', 0, '--to', $candidate->name)->output, qr/held up by:\s+lag: /,
            'a lagging candidate is refused beforehand';
        $brake->disconnect;

        $box->write_config($box->hook('master_ip_online_change_script', '[ "$1" = --command=start ]'));
        is_as_before($box, $box->regent('switch', '--yes'), qr/master_ip_online_change_script exited with 1/);
        like "@{ ($box->hook_calls)[-1] }", qr/--command=start .*--new_master_port=${\ $primary->port}/,
            'the stop hook is undone with a start for the old primary';

        $box->write_config(master_ip_online_change_script => undef);
        $switch = $box->start_regent('switch', '--yes', { fault => 'INT,block' });
        is_as_before($box, $switch, qr/interrupted by a signal/) if $switch->exit_code;
        is $switch->exit_code, 1, 'Ctrl-C undoes it';

        $client = $primary->session('app', 'app');
        $client->do($_) for 'BEGIN', 'INSERT INTO app.other VALUES (4)';
        wait_until 'the transaction is old enough',
            sub { $box->regent('switch', '--dry-run')->stdout =~ /open transaction: session \d+, app from localhost/ };
        is $box->regent('switch', '--yes', '--kill-blockers')->exit_code, 0,
            '--kill-blockers gets past an open transaction';
        is_intact($box, writer => $writer, primaries => [$primary, $candidate], replicas => [$primary, $other]);
    };

    subtest
        "$software: a writer with every privilege reconnects as fast as it can, and another hammers the candidate" =>
        sub {
        my $box = sandbox(software => $software, semisync => 1);
        my ($primary, $candidate, $other) = $box->databases;
        my $address = $box->directory->child('address');
        $address->spew("$primary");
        $box->write_config($box->hook(
            'master_ip_online_change_script',
            qq{[ "\$1" = --command=stop ] || { printf $candidate > $address.new; mv $address.new $address; }}
        ));
        my $boss   = $box->writer(3, user => 'boss', address_file => $address, reconnect => 1, pause => 0, retry => 0);
        my $hammer = Regent::Test::Writer->start($box->directory, [[$candidate]], pause => 0, retry => 0);
        $boss->await_acks(20);
        my $switch = $box->regent('switch', '--yes');
        is $switch->exit_code, 0, 'the switch is done' or diag $switch->output;
        $hammer->await_acks(5);
        is scalar($hammer->stop->missing_on($candidate)), 0, 'the early writes on the candidate are kept';
        is_intact($box, writer => $boss, primaries => [$primary, $candidate], replicas => [$primary, $other]);
        };
}

subtest '500 clients that reconnect at once' => sub {
    my $box = sandbox(gtid => 1, options => { max_connections => 1200 });
    my ($primary, $candidate, $other) = $box->databases;
    my $writer = $box->writer(2);
    my $dial =
        sub { DBI->connect('dbi:mysql:host=127.0.0.1;port=' . $primary->port, 'app', 'app', { PrintError => 0 }) };
    my @crowd = map { $dial->() } 1 .. 500;
    my ($switch, $reconnects, $id) = ($box->start_regent('switch', '--yes'), 0, 0);
    local $SIG{PIPE} = 'IGNORE';
    my $round = sub {
        my @sent =
            grep { $_ && $_->do(--$id % 51 ? 'DO 1' : "INSERT INTO app.writes VALUES ($id, NULL)", { async => 1 }) }
            @crowd;
        my %is_fine = map { $_->mysql_async_result ? ($_ => 1) : () } @sent;
        @crowd = map { $_ && $is_fine{$_} ? $_ : (++$reconnects && $dial->()) } @crowd;
    };
    $round->() while $switch->is_running || !$reconnects && !$switch->exit_code;
    is $switch->exit_code, 0, 'the switch finishes' or diag $switch->output;
    cmp_ok $reconnects, '>', 0, 'the clients reconnected';
    is_intact($box, writer => $writer, primaries => [$primary, $candidate], replicas => [$primary, $other]);
};

subtest 'through a monitor, now and on a schedule' => sub {
    my $box = sandbox();
    my ($first, $second, $third) = $box->databases;
    like $box->regent('switch', '--yes', '--at', '+1h')->stderr, qr/none is running/, 'a schedule needs a monitor';
    my $monitor = $box->monitor;
    my $writer  = $box->writer;

    like $box->regent('switch', '--yes', '--at', '+1h', { env => { TZ => 'XYZ-3' } })->stdout,
        qr/Scheduled a switch .* XYZ \(UTC\+0300\)/, 'the time is echoed with its zone';
    like $box->regent('switch', '--cancel')->stdout, qr/Cancelled/,                    '--cancel removes it';
    like $box->regent('status')->stdout,             qr/\A(?!.*Scheduled).*Monitor:/s, 'from status too';

    $box->regent('switch', '--yes', '--at', '+1h');
    my $switch = $box->regent('switch', { input => "yes\n" });
    like $switch->stdout, qr/^block .*^open .*writes were blocked for \d/ms,
        'the steps are shown as the monitor takes them';
    $monitor->await_output(qr/is dropped: the primary is now \Q$second/);
    like $monitor->output, qr/watching \Q$second/, 'the monitor watches the new primary';

    $box->regent('pause');
    $box->regent('switch', '--yes', '--to', 'server3', '--at', '+1s');
    $monitor->stop;
    $monitor = $box->monitor;
    like $box->regent('status')->stdout, qr/Scheduled: a switch to \Q$third/, 'a schedule outlasts a restart';
    $box->regent('resume');
    is $box->await_operation(switch => 2)->{outcome}, 'done', 'and is carried out';
    is_intact($box, writer => $writer, primaries => [$first, $second, $third], replicas => [$first, $second]);
    is_deeply [map { $_->{winner} } $box->regent('history', '--json')->json->{operations}->@*], ["$second", "$third"],
        'history lists both';

    $monitor->stop;
    $box->state_dir->child('state.json')
        ->edit_raw(sub { s/"schedule":null/"schedule":{"at":1000,"primary":"$third"}/ });
    $box->monitor->await_output(qr/is dropped: it is long overdue/);
};

done_testing;
