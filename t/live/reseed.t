#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The reseed, with the real CLONE plugin and mariadb-backup.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rewind 'depose_with';

sub cluster_of ($software, %options) {
    my $box = cluster(
        software => $software,
        options  => $software eq 'mariadb' ? {} : { plugin_load_add => 'mysql_clone.so' },
        %options
    );
    return ($box, $box->databases);
}

# The test stands in for the service manager, which starts the server when a file appears.
sub set_up ($box, $target) {
    $_->local_sql('GRANT BACKUP_ADMIN, CLONE_ADMIN ON *.* TO regent')
        for $target->software->is_mariadb ? () : $box->databases;
    my ($pid_file, $wanted) = map { $target->directory->child($_) } qw(pid start-wanted);
    $box->sections->{ $target->name } = {
        start_command => "touch $wanted",
        stop_command  => "kill \$(cat $pid_file); while [ -e $pid_file ]; do sleep 0.1; done"
    };
    return $box->write_config;
}

sub reseed ($box, $target, %options) {
    my $command = $box->start_regent('rejoin', "$target", '--reseed', { input => "yes\n", %options });
    my $serve   = sub { $target->directory->child('start-wanted')->remove && $target->await_end->start };
    wait_until 'the reseed ends', sub { $serve->(); !$command->is_running }, 180;
    $serve->();
    return $command;
}

for my $software ('mariadb', in_full('8.4')) {
    my $is_maria = $software eq 'mariadb';

    scenario "$software: a diverged server is reseeded, also after an interruption" => sub {
        my ($box, $primary, $donor, $target) = cluster_of($software, gtid => !$is_maria);
        my $needs =
            $is_maria ? qr/stop_command is not set for \Q$target\E/ : qr/lacks CLONE_ADMIN on \Q$target\E\n.*GRANT/;
        like $box->regent('check')->stdout, qr/a reseed could not run: .*$needs/, 'check says what to set up';
        set_up($box, $target);
        is_deeply $box->regent('check', '--json')->json->{reseedable}, ["$target"], 'and then, that it could run';

        $target->sql('STOP SLAVE', 'CHANGE MASTER TO MASTER_DELAY = 1')
            ->unsealed('INSERT INTO app.writes VALUES (0, NULL)');
        my $writer = $box->writer(1, pause => 0.02);
        like reseed($box, $target, input => "no\n")->stdout, qr/DESTROY all data.*copy \Q$donor\E.*\(yes\/NO\)/s,
            'it asks first';
        is $target->value('SELECT COUNT(*) FROM app.writes WHERE id = 0'), 1, 'and no destroys nothing';

        like reseed($box, $target, fault => 'KILL,copy')->stdout, qr/1 transactions of its own are saved in/,
            'its own transaction is saved';
        like $box->regent('rejoin', 'server3', '--yes')->output, qr/reseed .* was interrupted.*--reseed/,
            'a half-made copy is not attached';
        my $command = reseed($box, $target);
        is $command->exit_code,               0, 'a second run completes it' or diag $command->output;
        is $target->replication->{SQL_Delay}, 1, 'it has its own delay again';
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$donor, $target]);
    };

    scenario "$software: in a pair, a former primary is copied from its busy successor" => sub {
        my ($box, $old, $winner) = cluster_of($software, size => 2, gtid => $is_maria);
        set_up($box, $old)->write_config(repl_password => $box->repl_password);
        depose_with($box, $old, sub { $old->sql('CREATE TABLE app.lost (id INT)') });
        my $writer  = $box->writer(2, pause => 0.005);
        my $command = reseed($box, $old);
        is $command->exit_code, 0, 'it is reseeded' or diag $command->output;
        like $command->stdout, qr/read from the primary/, 'after a warning of the load';
        is_intact($box, writer => $writer, primaries => [$winner], replicas => [$old]);
    };

    scenario "$software: the only acker of a pair is reseeded, and the primary goes on committing" => sub {
        my ($box, $primary, $acker) = cluster_of($software, size => 2, gtid => !$is_maria, semisync => 1);
        set_up($box, $acker);
        my $writer  = $box->writer(2, pause => 0.005);
        my $command = reseed($box, $acker);
        is $command->exit_code, 0, 'it is reseeded' or diag $command->output;
        like $command->stdout, qr/fewer semi-sync replicas/, 'after a warning';
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$acker]);
        is $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_%_clients'}), 1, 'it acknowledges again';
        is $primary->value(q{SHOW VARIABLES LIKE 'rpl_semi_sync_master_enabled'}), 'ON',
            'and the primary waits for that';
    };
}

done_testing;
