#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use DBI;
use Test::More;
use Regent::Test;

sub is_intact_after ($box, $writer, $record) {
    my ($primary, @replicas) = $box->databases;
    my $winner = $box->database($record->{winner});
    return is_intact(
        $box,
        writer    => $writer,
        primaries => [$primary, $winner],
        replicas  => [grep { $_ ne $winner } @replicas]
    );
}
use Regent::Test::Proxy;

sub is_untouched ($box, $primary, @replicas) {
    is scalar($box->history('failover')), 0, 'there was no failover';
    return is_intact($box, primaries => [$primary], replicas => \@replicas);
}

# The monitor has looked often enough once failure_timeout has passed twice over on the server's own clock.
sub outlast_timeout ($replica) { return $replica->value('SELECT SLEEP(2)') }

for my $ssh (1, 0) {
    subtest "only the manager loses the primary (ssh=$ssh)" => sub {
        my $box = sandbox(ssh => $ssh);
        my ($primary, @replicas) = $box->databases;
        my $link = Regent::Test::Proxy->start($primary->port);
        $box->sections->{server1} = { port => $link->port, repl_port => $primary->port };
        my $monitor = $box->write_config(failure_timeout => 1)->monitor;
        $_->sql('STOP SLAVE SQL_THREAD') for $ssh ? @replicas : $replicas[0];
        $link->cut;
        $monitor->await_output(qr/alive: it answers on the host of .*no failover/);
        outlast_timeout($replicas[0]);
        $link->heal;
        $monitor->await_output(qr/answers again/);
        $_->sql('START SLAVE') for @replicas;
        is_untouched($box, $primary, @replicas);
    };
}

subtest 'a primary that answers with errors is alive' => sub {
    my $box = sandbox(options => { max_connections => 20 });
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->write_config($box->hook('alert_script'), failure_timeout => 1)->monitor;
    my $cut_off = sub {
        $primary->dbh->do("KILL $_")
            for $primary->column(q{SELECT id FROM information_schema.processlist WHERE user = 'regent'});
    };

    $cut_off->();
    wait_until 'the monitor is back', sub { $box->regent('status')->exit_code == 0 };

    $primary->local_sql(q{ALTER USER regent IDENTIFIED BY 'changed'});
    $cut_off->();
    $monitor->await_output(qr/alive: .*Access denied/);
    outlast_timeout($replicas[0]);

    my @crowd;
    while (my $client = eval { $primary->session('boss', 'app') }) {
        push @crowd, $client;
    }
    $monitor->await_output(qr/alive: .*Too many connections/);
    outlast_timeout($replicas[0]);
    @crowd = ();

    $primary->local_sql('ALTER USER regent IDENTIFIED BY ' . $primary->dbh->quote($box->password));
    $monitor->await_output(qr/answers again/);
    ok scalar(grep { "@$_" =~ /--event=diagnosis.*Access denied/ } $box->hook_calls), 'an alert was sent';
    is_untouched($box, $primary, @replicas);
};

for my $case ([software => 'mariadb', semisync => 1], in_full([software => '8.4', gtid => 1])) {
    subtest "a frozen primary is killed and replaced (@$case)" => sub {
        my $box = sandbox(@$case);
        my ($primary, @replicas) = $box->databases;
        my $monitor = $box->write_config(failure_timeout => 2)->monitor;
        my $writer  = $box->writers_everywhere;
        $writer->await_acks(10);
        $primary->freeze;
        is $replicas[0]->replication->{Slave_IO_Running}, 'Yes', 'the replicas notice nothing';
        my $record = $box->await_operation('failover');
        is $record->{diagnosis}{name}, 'silent', 'it is silent';
        cmp_ok $record->{detected_in}, '>=', 2, 'and was given failure_timeout';
        is $record->{verdict}{name}, 'lossless', 'lossless';
        ok Regent::Test::Util::has_ended($primary->pid), 'its process is gone';
        is_intact_after($box, $writer, $record);
    };
}

subtest 'with no SSH at all, a GTID cluster still fails over' => sub {
    my $box = sandbox(
        software => '8.0',
        gtid     => 1,
        workers  => 4,
        ssh      => 0,
        semisync => 1,
        sections => { server3 => { candidate_master => 1 } }
    );
    my ($primary, $ahead, $candidate) = $box->databases;
    like $box->regent('check')->stdout, qr/cannot be reached over SSH, so its logs cannot be read/,
        'check says what is given up';
    my $monitor = $box->write_config(failure_timeout => 2)->monitor;
    my $writer  = $box->writers_everywhere;
    $candidate->sql('STOP SLAVE IO_THREAD');
    $writer->await_acks(20);
    $primary->freeze;
    my $record = $box->await_operation('failover');
    is $record->{verdict}{name}, 'lossless', 'lossless by semi-sync' or diag $monitor->output;
    is_intact($box, writer => $writer, primaries => [$primary, $candidate], replicas => [$ahead]);
};

subtest 'a primary that is shutting down is waited for' => sub {
    my $box       = sandbox(software => '8.4', gtid => 1);
    my ($primary) = $box->databases;
    my $monitor   = $box->monitor;
    my $writer    = $box->writer;
    $writer->await_acks(10);
    $primary->shut_down;
    my $record = $box->await_operation('failover');
    like $monitor->output,                               qr/stopping: /,        'it was seen stopping';
    like $primary->directory->child('error.log')->slurp, qr/Shutdown complete/, 'and was left to finish';
    is_intact_after($box, $writer, $record);
};

subtest 'a primary that lacks ackers is stalled, and is not replaced even under ping_type=INSERT' => sub {
    my $box = sandbox(semisync => 1);
    my ($primary, @replicas) = $box->databases;
    $primary->local_sql('GRANT ALL ON infra.* TO regent');
    my $monitor = $box->write_config(failure_timeout => 1, ping_type => 'INSERT')->monitor;
    wait_until 'the trial writes arrive', sub { $replicas[0]->value('SELECT val FROM infra.chk_masterha') };
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    $monitor->await_output(qr/stalled: commits wait for a semi-sync acknowledgement/);
    outlast_timeout($replicas[0]);
    $_->sql('START SLAVE') for @replicas;
    $monitor->stop;
    is_untouched($box, $primary, @replicas);
};

subtest '--observe only says what it would do' => sub {
    my $box = sandbox();
    my ($primary, @replicas) = $box->databases;
    $box->write_config(map { $box->hook($_) } qw(master_ip_failover_script alert_script report_script));
    my $monitor = $box->start_regent('monitor', '--observe')->await_output(qr/observing/);
    is $_->value(q{SELECT COALESCE(IS_USED_LOCK('regent'), IS_USED_LOCK('MHA_Master_High_Availability_Monitor'))}),
        undef, 'no lock'
        for $box->databases;
    $primary->crash;
    $monitor->await_output(qr/would promote \Q$replicas[0]/)->stop;
    is $_->replication->{Slave_IO_Running}, 'Connecting', 'no change' for @replicas;
    is scalar($box->hook_calls),            0,            'no hook';
    ok !-e $box->state_dir, 'no file';
};

subtest 'pause, and a reload' => sub {
    my $box = sandbox();
    my ($primary, $first, $second) = $box->databases;
    my $monitor = $box->monitor;
    $box->config->append("no_such_key=1\n");
    $monitor->signal('HUP')->await_output(qr/the old settings stay in force: .*no_such_key/);
    $box->sections->{server3} = { candidate_master => 1 };
    $box->write_config;
    $monitor->signal('HUP')->await_output(qr/reloading.*watching/s);

    is $box->regent('pause')->exit_code, 0, 'paused';
    $monitor->stop;
    $monitor = $box->monitor;
    $primary->crash;
    $monitor->await_output(qr/no failover .*paused/);
    $box->regent('resume');
    $box->await_operation('failover');
    is_intact($box, primaries => [$second], replicas => [$first]);
};

done_testing;
