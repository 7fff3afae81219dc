#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# MHA's commands. xt/mha-peer.t compares them with MHA itself.

use lib 't/lib';
use Test::More;
use Regent::Test;

sub mha ($box, $name, @arguments) { return $box->command("masterha_$name", '--conf', $box->config, @arguments) }

sub start_manager ($box, @flags) {
    my $manager = mha($box, 'manager', @flags)->await_output(qr/Ping\(SELECT\) succeeded/);
    $box->await_memory;
    return $manager;
}

subtest 'a manager fails over once, with the tail, and with a hook that loads MHA::DBHelper' => sub {
    my $box = sandbox(gtid => 1, size => 4);
    my ($primary, $first, $second, $third) = $box->databases;
    my $hook = $box->directory->child('hook.pl');
    $hook->spew(<<'PERL');
use MHA::DBHelper; use MHA::NodeUtil; use MHA::ManagerConst; use MHA::ManagerUtil;
my %flag = map { /^--(\w+)=(.*)/s } @ARGV;
exit 0 if $flag{command} ne 'start';
my $server = new MHA::DBHelper();
$server->connect(@flag{qw(new_master_ip new_master_port new_master_user new_master_password)}, 1);
print 'was read-only: ', $server->is_read_only, ', at ', ($server->show_master_status)[0], "\n";
exit($server->disable_log_bin_local || $server->disable_read_only || $server->kill_threads({ Id => 999999 }));
PERL
    $box->write_config(master_ip_failover_script => "$^X $hook", handle_raw_binlog => 1);
    like $box->regent('check')->stdout, qr/note +handle_raw_binlog is not needed/,
        'check names a parameter that is no longer needed';
    is mha($box, 'check_ssh')->exit_code,       0,                                     'masterha_check_ssh';
    is mha($box, 'check_repl')->finish->stdout, "\nMySQL Replication Health is OK.\n", 'masterha_check_repl';

    my $manager = start_manager($box, '--remove_dead_master_conf', '--no_such_flag');
    is mha($box, 'check_status')->finish->stdout,
        "app (pid:${\ $manager->pid}) is running(0:PING_OK), master:127.0.0.1\n", 'masterha_check_status';
    is mha($box, 'manager')->exit_code,      1, 'a second manager gives way';
    is mha($box, 'check_status')->exit_code, 0, 'and leaves the status file alone';

    $box->sections->{server3} = { candidate_master => 1 };
    $box->write_config;
    $manager->await_output(qr/reloading.*watching/s);
    $_->sql('STOP SLAVE IO_THREAD') for $first, $second, $third;
    insert_rows($primary, 5)->crash;
    is $manager->exit_code, 0, 'the manager exits 0' or diag $manager->output;
    my $new = qr/127\.0\.0\.1\(127\.0\.0\.1:${\ $second->port}\)/;
    like $manager->stderr, $_, "the log has $_"
        for qr/^\w{3} \w{3} [ \d]\d [\d:]{8} \d{4} - \[warning\] Master is down!$/m, qr/New master is $new/,
        qr/was read-only: 1, at bin\./,                       qr/----- Failover Report -----/,
        qr/Master failover to $new completed successfully\./, qr/Statement should be: CHANGE MASTER TO/;
    is_intact($box, primaries => [$second], replicas => [$first, $third], rows => 5);
    unlike $box->config->slurp, qr/\[server1\]/, 'the dead primary has left the config';
    is mha($box, 'check_status')->exit_code, 2, 'the status file is gone';

    $manager = start_manager($box);
    $second->crash;
    is $manager->exit_code, 1, 'a second failover within eight hours is refused';
    like $manager->stderr, qr{Last failover was done at \d{4}/\d\d/\d\d}, 'in words that scripts know';
    is mha($box, 'manager', '--ignore_last_failover')->exit_code, 0, 'a manager that starts after the death fails over';
    is_intact($box, primaries => [$first], replicas => [$third], rows => 5);
};

subtest 'switches, the monitor, and the secondary check' => sub {
    my $box = sandbox(software => '8.4');
    my ($first, $second, $third) = $box->databases;
    my @to = sub ($database) { ('--new_master_host=127.0.0.1', '--new_master_port=' . $database->port) }
        ->($second);
    $third->sql('SET GLOBAL read_only = 0');
    my $writer = Regent::Test::Writer->start($box->directory, [[$first, $second]]);
    is mha($box, 'master_switch', qw(--master_state=alive --check_only --interactive=0), @to)->exit_code, 0,
        '--check_only passes, with a writable replica';
    my $switch = mha($box, 'master_switch', qw(--master_state=alive --orig_master_is_new_slave),
        @to, { input => "\nyes\nyes\n" });
    is $switch->exit_code, 0, 'an online switch' or diag $switch->output;
    like $switch->stdout, qr/\(YES\/no\): Starting master switch from .*\? \(yes\/NO\): .*\(yes\/NO\): \z/,
        'with its three prompts';
    is $first->value('SELECT @@super_read_only'), 0, 'which sets nothing that MHA would not';
    $third->sql('SET GLOBAL read_only = 1');
    is_intact($box, writer => $writer, primaries => [$first, $second], replicas => [$first, $third]);

    my $secondary = sub (@flags) {
        $box->command(
            'masterha_secondary_check',
            qw(-s 127.0.0.1 --master_host=127.0.0.1),
            '--user=' . getpwuid $>,
            '--master_port=' . $second->port,
            '--port=' . $first->host->ssh_port,
            '--options=' . ($box->config->slurp =~ /ssh_options=(.*)/)[0],
            @flags
        )->exit_code;
    };
    is $secondary->(), 3, 'the secondary check reaches a live primary';
    my $manager = start_manager($box);
    is mha($box, 'stop')->finish->stdout, "Stopped app successfully.\n", 'masterha_stop';

    $first->sql('STOP SLAVE', 'CHANGE MASTER TO MASTER_RETRY_COUNT = 1000', 'START SLAVE')
        ;    # it would give up after 10 s
    my $monitor = mha($box, 'master_monitor')->await_output(qr/Ping\(SELECT\) succeeded/);
    $second->crash;
    is $monitor->exit_code, 20, 'masterha_master_monitor exits 20';
    is $monitor->stdout, "Master 127.0.0.1 is dead!\nIP Address: 127.0.0.1 Port: ${\ $second->port}\n",
        'and names the server';
    is $secondary->(),                          0, 'the secondary check agrees';
    is $secondary->('--port=' . $second->port), 2, 'unless its own host is gone';

    my @dead = (qw(--master_state=dead --dead_master_host=127.0.0.1), '--dead_master_port=' . $second->port);
    is mha($box, 'master_switch', @dead, { input => "yes\nno\nno\n" })->exit_code, 1,            'a declined failover';
    is $first->replication->{Slave_IO_Running},                                    'Connecting', 'has changed nothing';
    like mha($box, 'master_switch', @dead, '--interactive=0')->finish->stderr, qr/app\.failover\.error/,
        'but its flag blocks the next';
    is mha($box, 'master_switch', @dead, qw(--interactive=0 --ignore_last_failover))->exit_code, 0,
        'unless that is ignored';
    is_intact($box, primaries => [$first], replicas => [$third]);

    my @purge = (
        'purge_relay_logs',                                   '--socket=' . $third->socket,
        '--client_bindir=' . $third->software->base . '/bin', '--force'
    );
    $third->sql('SET GLOBAL relay_log_purge = 1');
    like $box->command(@purge)->finish->stdout, qr/relay_log_purge is enabled\. Exit\./,
        'purge_relay_logs leaves a purging server alone';
    like $box->command(@purge, '--disable_relay_log_purge')->finish->stdout, qr/operations succeeded\.\n\z/,
        'unless told';
    my @save = (
        'save_binary_logs',        '--binlog_dir=' . $second->datadir,
        '--start_file=bin.000001', '--start_pos=4',
        '--output_file=' . $box->directory . '/saved'
    );
    is $box->command(@save, "--command=$_")->exit_code, 0, "save_binary_logs --command=$_" for qw(test save);
};

done_testing;
