#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Patch night and membership: drain, undrain, roll, add and remove.

use lib 't/lib';
use Test::More;
use Regent::Cluster;
use Regent::Config;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Roll qw(make_restartable supervise);

sub is_done ($box, @command) {
    my $command = $box->regent(@command, '--yes');
    is $command->exit_code, 0, "regent @command" or diag $command->output;
    return $command;
}

sub is_declined ($box, $exit, $pattern, @command) {
    my $before  = $box->config->slurp_raw;
    my $command = $box->regent(@command, '--yes');
    is $command->exit_code, $exit, "regent @command exits $exit";
    like $command->output, $pattern, 'and says why';
    return is $box->config->slurp_raw, $before, 'the config is as it was';
}

sub await_green ($box) {
    return wait_until 'status is green', sub { my $status = status_of($box); $status->{ok} && $status };
}

scenario 'a drained server is not elected, repaired or alerted on' => sub {
    my ($box, $monitor, $primary, $second, $third) =
        watched_cluster(semisync => 1, sections => { server2 => { candidate_master => 1 } });
    is_done($box, drain => $second, '--reason', 'a new disk');
    like $box->regent('status')->stdout, qr/^Drain: +\Q$second\E, by \S+\@.*a new disk. 'regent undrain \Q$second\E'/m,
        'status says who, why, and how to end it';
    is_declined($box, 1, qr/writes would stop.*no replica could replace/s, drain => $third);
    is_declined($box, 1, qr/it is drained/,  'switch', '--to', $second);
    is_declined($box, 1, qr/is not drained/, undrain => $third);

    $second->shut_down;
    await_rounds($primary, 15);
    is await_green($box)->{summary}{state}, 'in maintenance', 'status is green while it is down';
    unlike $monitor->output, qr/\[(?:warning|error)\]/, 'and there is no alert';
    $second->start(skip_slave_start => 1, read_only => 0);
    insert_rows($primary, 5);
    await_rounds($primary);
    ok !$second->follows($primary), 'its replication is left stopped';
    is_done($box, undrain => $second);
    is $second->value('SELECT COUNT(*) FROM app.writes'), 10, 'an undrain returns once it has caught up';
    ok !$second->is_writable, 'and is read-only as before';

    is_done($box, drain => $second);
    $primary->crash;
    is is_replaced($box, $primary, [$second, $third], rows => 10)->{winner}, "$third", 'a failover passes it over';
};

scenario 'a roll under load stops at a failure, and goes on from there' => sub {
    my $box = make_restartable(cluster(gtid => 1, semisync => 1));
    my ($primary, $second, $third) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writer(2, pause => 0.01);
    my $script  = $box->directory->child('patch');
    my $restart = "cd ${\ $box->directory}/\$REGENT_SERVER; kill \$(cat pid); touch wanted";
    $script->spew(qq{[ \$REGENT_PORT != ${\ $third->port} ] || { echo no such package; exit 3; }\n$restart\n});

    my $roll = $box->start_regent('roll', '--yes', '--run', "sh $script");
    is_deeply [supervise($box, $roll)], [$second], 'one server is restarted';
    is $roll->exit_code, 20, 'and then it stops';
    like $roll->output, qr/no such package.*\Q$third\E stays drained.*'regent roll' again/,
        'saying why, and what to do';
    is status_of($box)->{summary}{next}, 'regent roll --run COMMAND', 'as does status';
    is_declined($box, 1, qr/begun with --run/, 'roll');

    $script->spew("$restart\n");
    $roll = $box->start_regent('roll', '--yes', '--run', "sh $script");
    is_deeply [supervise($box, $roll)], [$third, $primary], 'the others follow, the primary last';
    is $roll->exit_code, 0, 'to the end' or diag $roll->output;
    is_deeply [map { $_->{kind} } grep { $_->{winner} } $box->history], ['switch'], 'with one switch, and no failover';
    is_intact($box, writer => $writer, primaries => [$primary, $second], replicas => [$primary, $third]);
    is_deeply [await_green($box)->{holds}->@*], [], 'nothing is left drained';
};

scenario 'a crash during a roll is failed over' => sub {
    my $box = make_restartable(cluster(gtid => 1, semisync => 1));
    my ($primary, $second, $third) = $box->databases;
    $box->monitor;
    my $writer = $box->writer(2, pause => 0.01);
    my $roll   = $box->start_regent('roll', '--yes');
    supervise($box, $roll, sub ($) { $primary->crash; await_promotion($box) });
    is $roll->exit_code, 20, 'the roll stops';
    like $roll->output, qr/\Q$third\E has become the primary/, 'since the primary has changed';
    is is_replaced($box, $primary, [$second, $third], writer => $writer)->{verdict}{name}, 'lossless',
        'nothing is lost';
    is $box->regent('roll', '--cancel')->exit_code, 0, 'it can be given up';
    unlike $box->regent('status')->stdout, qr/^(?:Roll|Drain):/m, 'and is gone';
};

scenario 'a pair is rolled only by force, and never stalls' => sub {
    my $box = make_restartable(cluster(size => 2, semisync => 1));
    my ($primary, $replica) = $box->databases;
    is_declined($box, 1, qr/writes would stop.*--force/, 'roll');
    my $writer = $box->writer(2, pause => 0.01);
    my $roll   = $box->start_regent('roll', '--yes', '--force');
    is scalar(supervise($box, $roll, sub ($) { $writer->await_acks(3) })), 2, 'writes go on while each is down';
    is $roll->exit_code, 0, 'also without a monitor or GTIDs' or diag $roll->output;
    is $replica->value('SELECT @@rpl_semi_sync_master_enabled'), 1, 'semi-sync is back';
    is_intact($box, writer => $writer, primaries => [$primary, $replica], replicas => [$primary]);
};

scenario 'servers come and go beside a running monitor' => sub {
    my $box = cluster(gtid => 1, semisync => 1, size => 4);
    my ($primary, $second, $third, $fourth) = $box->databases;
    my $ssh_port = 'ssh_port=' . $fourth->host->ssh_port;
    $box->config->edit(sub { s/^\[server3\]/# for reports\n$&/m });
    my $monitor = $box->monitor;
    my $writer  = $box->writer(2, pause => 0.01);
    my $whole   = $box->config->slurp_raw;

    is_declined($box, 1, qr/is the primary/, remove => $primary);
    is_done($box, remove => 'server4');
    is $box->config->slurp_raw, $whole =~ s/\[server4\].*//sr, 'only its section is gone from the config';
    ok !$fourth->replication, 'it no longer replicates';
    is scalar(await_green($box)->{servers}->@*), 3, 'and the monitor has let it go';

    is_declined($box, 2, qr/is no address/,          add => 'db4:http');
    is_declined($box, 2, qr/Did you mean no_master/, add => $fourth, '--set', 'no_mastr=1');
    is_declined($box, 1, qr/cannot be reached/,      add => '127.0.0.1:1');
    is_declined($box, 1, qr/a member already/,       add => $third);
    $fourth->sql('SET GLOBAL read_only = 0');
    is_declined($box, 1, qr/another cluster's primary/, add => $fourth);
    $fourth->sql('SET GLOBAL read_only = 1');
    is_done($box, add => $fourth, '--set', $ssh_port, '--set', 'candidate_master=1');
    like $box->config->slurp_raw, qr/# for reports\n\[server3\].*\[server4\]\nhostname=/s, 'it is appended';
    is await_green($box)->{candidate}, "$fourth", 'and is the candidate';
    unlike $monitor->output, qr/reloading|unexpected/, 'the watch was never broken';

    $primary->crash;
    is_replaced($box, $primary, [$second, $third, $fourth], writer => $writer);
    is_declined($box, 1, qr/comes back writable/, remove => $primary);
    is_done($box, remove => $primary, '--force');
};

scenario 'a reading that is under way does not lock a removed server again' => sub {
    my $box     = cluster();
    my $removed = ($box->databases)[-1];
    my $holder  = sub () { $removed->value(q{SELECT IS_USED_LOCK('regent')}) };
    my $config  = Regent::Config->load($box->config->stringify, global => '/dev/null');
    my $cluster = Regent::Cluster->new(config => $config);
    $cluster->lock->acquire->get;
    ok $holder->(), 'a member is locked';

    my $reading = $cluster->snapshot(patience => 30);
    $cluster->change_members($config->with_servers(grep { $_->{id} ne $removed } $config->servers->@*));
    $reading->get;
    ok !$cluster->server("$removed")->is_locked, 'the manager holds no lock there afterwards';
    wait_until 'another manager could take it', sub { !$holder->() };
    $cluster->shut_down;
};

done_testing;
