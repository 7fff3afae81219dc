#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Types the commands of the walk-through and of the maintenance page, and expects the output that they show, numbers
# aside. The test has an /etc of its own, and plays systemd and the remote shell. SHOW=1 prints all that comes out.

use lib 't/lib';
use Regent::Test::Lab;
use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Roll 'supervise';
use Regent::Test::Util qw(checkout run_or_die);

needs('root, iproute2 and nftables', $ENV{REGENT_IN_LAB});

my $scratch = tempdir('regent-XXXXXX');
my $manual  = join '', map { checkout->child("docs/$_.md")->slurp } qw(start maintenance);

sub own_etc () {
    $scratch->child($_)->mkpath for qw(upper work bin);
    run_or_die(qw(mount -t overlay overlay -o), "lowerdir=/etc,upperdir=$scratch/upper,workdir=$scratch/work", '/etc');
    path('/etc/regent')->remove_tree;
    path('/etc/regent/clusters')->mkpath;
    path('/etc/hosts')->spew("127.0.0.1 localhost\n", map { "192.0.2.$_ db$_\n" } 1 .. 4);
    $scratch->child('bin/systemctl')
        ->spew("#!/bin/sh\nkill \$(cat ~/pid); while [ -e ~/pid ]; do sleep 0.05; done; touch ~/wanted\n");
    return $scratch->child('bin/systemctl')->chmod(oct 755);
}

# The hosts get their addresses in the order of their making.
sub bare_servers () {
    my $box = lab_cluster(gtid => 1, port => 3306, ssh_port => 22, host_env => "PATH=$scratch/bin:/usr/bin:/bin");
    $box->add_stranger;
    my ($account) = $manual =~ /```sql\n(.*?);\n```/s;
    $_->local_sql('DROP USER regent', split /;\n/, $account) for $box->databases, $box->strangers;
    $_->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_HOST = 'db1'}, 'START SLAVE') for ($box->databases)[1, 2];
    $_->host->start_sshd for $box->strangers;
    path('/etc/masterha_default.cnf')->spew(
        "[server default]\n",
        $box->config->slurp =~ /^((?:manager_workdir|ssh_options)=.*\n)/mg,
        'remote_workdir=' . $box->directory . "\n"
    );
    return $box;
}

sub add_settings ($box, $lines) {
    my $catcher = ($box->hook('alerted'))[1];
    return path('/etc/regent/clusters/app.cnf')
        ->edit(sub { s/^\[server default\]\n\K/$lines =~ s{^alert_script=\K.*}{$catcher}mr/me });
}

sub type ($box, $line) {
    my %env     = (PATH => checkout . "/bin:$ENV{PATH}");
    my $command = $box->command('/bin/sh', '-c', $line, { env => \%env });
    supervise($box, $command);
    return $command;
}

sub without_numbers ($text) { return $text =~ s/\d+(?:\.\d+)*/N/gr =~ s/ +/ /gr =~ s/\S+\@\S+,/USER,/gr }

sub lines_missing ($command, @expected) {
    my %is_there = map { without_numbers($_) => 1 } split /\n/, $command->output;
    return grep { !$is_there{ without_numbers($_) } } grep { /\S/ && $_ ne '...' } @expected;
}

sub play ($box, $line, @expected) {
    return $box->command(qw(regent monitor --conf-dir /etc/regent/clusters))->await_output(qr/watching/)
        if $line eq 'sudo systemctl enable --now regent';
    if (my ($number, $remote) = $line =~ /\Assh root\@db(\d) (.*)/) {
        my $database = ($box->databases)[$number - 1];
        return $database->start if $remote =~ /start/;
        await_rounds($database, 2);
        return $database->crash;
    }

    # What only looks may have to wait for the monitor.
    my $command;
    my $is_as_shown = sub { !lines_missing($command = type($box, $line), @expected) };
    my $is_right =
        $line =~ /\Aregent (?:status|history)/ ? eval { wait_until 'it is as shown', $is_as_shown } : $is_as_shown->();
    my $has_passed = ok $is_right && !$command->exit_code, $line;
    diag $command->output, map { "missing: $_\n" } lines_missing($command, @expected) if !$has_passed;
    return $ENV{SHOW} && diag "\$ $line\n", $command->output;
}

scenario 'the manual is true' => sub {
    own_etc();
    my $box = bare_servers();
    while ($manual =~ /^```(console|ini)\n(.*?)^```/msg) {
        my ($kind, $text) = ($1, $2);
        add_settings($box, $text) if $kind eq 'ini' && $text !~ /\A\[mysqld/;
        play($box, split /\n/) for $kind eq 'console' ? grep { length } split /^\$ /m, $text : ();
    }
    my ($primary, @replicas) = $box->roles;
    is_intact($box, primaries => [$primary], replicas => \@replicas);
    ok scalar(grep { m{\A192\.0\.2\.200/} } $box->lab->addresses($primary->host)), 'and has the address';
};
system qw(umount --lazy /etc);

done_testing;
