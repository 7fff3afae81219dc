#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# From bare servers to strict semi-sync: `init`, `semisync` and `semisync_degrade`.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;
use Regent::Test::Case;

# Replaces the sandbox's config with one that `init` writes.
sub init ($box, $member, @flags) {
    my $secret = $box->directory->child('secret');
    $secret->spew($box->password . "\r\n");
    $box->{shared} //= [$box->config->slurp =~ /^((?:manager_workdir|ssh_options|ping_interval|failure_timeout)=.*)/mg];
    $box->config->remove;
    return $box->regent(
        init => $member,
        '--user=regent', "--password-file=$secret", map({ "--set=$_" } $box->{shared}->@*), @flags
    );
}

sub await_strict ($box) {
    return wait_until 'semi-sync is in force',
        sub { my $status = status_of($box); $status->{ok} && $status->{guarantees}{fence} };
}

sub waits ($database) { return $database->value(q{SHOW VARIABLES LIKE 'rpl_semi_sync_master_enabled'}) eq 'ON' }

for my $software ('8.4', in_full('mariadb')) {
    scenario "$software: init, semisync=1 and a monitor lose nothing in a power cut" => sub {
        my $box = lab_cluster(software => $software, gtid => 1, port => 3306);
        my ($primary, @replicas) = $box->databases;
        my $init = init($box, $replicas[1]->ip, '--json');
        is_deeply $init->json->{servers}, [map { "$_" } $box->databases], 'a replica leads to the whole cluster';
        is $box->config->stat->mode & oct 777, oct 600, 'the config is private';
        like $init->json->{check}{outlook}{power_cut}, qr/are lost.*semisync=1/, 'and check says what is missing';

        $box->config->edit(sub { s/^#semisync=/semisync=/m });
        my $writer = $box->writers_everywhere(pause => 0.01);
        $box->start_regent('monitor');
        await_strict($box);
        is $_->value('SELECT @@super_read_only'), 1, "$_ is as closed as it was"
            for $software eq 'mariadb' ? () : @replicas;

        $replicas[0]->shut_down->start;
        wait_until 'a restarted replica acknowledges again', sub {
            $replicas[0]->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_slave_status'}) eq 'ON';
        };
        await_rounds($primary);
        await_strict($box);
        $box->lab->cut_power($primary);
        my $record = is_replaced($box, $primary, \@replicas, writer => $writer);
        is $record->{verdict}{name}, 'lossless', 'the verdict says so too';
        ok waits($box->database($record->{winner})), 'and the new primary waits for its replica';
    };
}

scenario 'init says what it cannot find, and overwrites nothing' => sub {
    my $box = cluster(ssh => 0);
    my ($primary, $second, $third) = $box->databases;
    my $init = init($box, $second);
    is $init->exit_code, 10, 'without the ports of the replicas, it is not ready';
    my ($grant) = $init->stdout =~ /Not found: 1 of .*run there: (GRANT .*?)\. Name/ or return fail $init->output;
    my $written = $box->config->slurp;
    is $box->regent(init => $primary, '--user=regent', '--password-file=/dev/null')->exit_code, 2,
        'a second one is refused';
    is $box->config->slurp, $written, 'and the file stays';

    $primary->local_sql($grant);
    is scalar(init($box, $primary, '--json')->json->{servers}->@*), 3, 'with the grant that it names, it finds all';
    is $box->command('regent', 'pause', { env => { REGENT_CONF => $box->config } })->exit_code, 0,
        'REGENT_CONF names the config';
    $box->config->edit(sub { s/^#semisync=1/semisync=2/m });
    like $box->regent('check')->stdout, qr/^error .*only one acknowledgement/m, 'MariaDB cannot give semisync=2';
    $box->config->edit(sub { s/^semisync=2/semisync=3/m });
    like $box->regent('check')->stderr, qr/line \d+: semisync=3 needs as many replicas/, 'and three servers not 3';
    like init($box, $primary, '--user=nobody')->stderr, qr/Access denied.*Check the password/,
        'a wrong account is named';
    ok !$box->config->exists, 'and nothing is written';
};

scenario 'semisync_degrade lets a pair go on, on record, until the replica is back' => sub {
    my ($box, $monitor, $primary, $replica) =
        watched_cluster(size => 2, settings => { semisync => 1, semisync_degrade => 1 });
    await_strict($box);
    my $writer = $box->writer(2, pause => 0.01);
    $replica->crash;
    is $box->await_operation('degrade')->{outcome}, 'done', 'the count is lowered';
    $writer->await_acks(3);
    my $status = status_of($box);
    like codes_in($status->{blockers}), qr/semisync_lowered/, 'status is red';
    is_deeply [keys $status->{guarantees}->%*], ['rescue'], 'and claims nothing of semi-sync';

    $replica->start;
    await_strict($box);
    ok waits($primary), 'it is raised again';

    $replica->crash;
    $box->await_operation(degrade => 2);
    $writer->await_acks(3);
    lose_host($primary);
    $replica->start;
    my $record = $box->regent('failover', '--yes', '--accept-loss', '--json')->json;
    isnt $record->{verdict}{name}, 'lossless', 'no verdict rests on the old count';
};

done_testing;
