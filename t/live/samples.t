#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The samples, in a real failover. ProxySQL, ipmitool and sendmail are stood in for by programs that record their input.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;
use Regent::Test::Util qw(checkout program run_or_die);

needs('root, iproute2, nftables and logrotate', $ENV{REGENT_IN_LAB} && program('logrotate'));

my $samples = checkout->child('samples');
my $lab     = Regent::Test::Lab->new;
my $box     = sandbox(lab => $lab, gtid => 1);
my ($first, $second, $third) = $box->databases;
my $directory = $box->directory;
my %env =
    (PATH => "$directory:${\ checkout}/bin:$ENV{PATH}", HA_RSCTMP => "$directory", OCF_RESKEY_conf => $box->config);

$box->hook(@$_) for ['mysql'], [ipmitool => 'echo Chassis Power is off'], [sendmail => "cat > $directory/mail"];
$directory->child('all')->spew(
    map { "$samples/hooks/$_ \"\$@\" || exit\n" } 'vip 192.0.2.200/24 eth0',
    'keepalived tracked',
    'proxysql admin.cnf 10'
);
$_->directory->child('.bashrc')->spew("cd\n") for $box->databases;
$box->write_config(
    (map { $_ => "sh $directory/all" } qw(master_ip_failover_script master_ip_online_change_script)),
    shutdown_script => "$samples/hooks/ipmi-power-off bmc ADMIN secret",
    report_script   => "$samples/hooks/mail-report --to=dba\@example.com",
    manager_log     => "$directory/app.log",
);

sub agent ($action) { return $box->command("$samples/pacemaker", $action, { env => \%env })->exit_code }

sub holders () {
    return [
        map { "$_" } grep {
            grep { /\.200\// }
                $lab->addresses($_->host)
        } $box->databases
    ];
}

is agent('monitor'), 7, 'Pacemaker: not running';
is agent('start'),   0, 'started';
is agent('monitor'), 0, 'running';
END { local $? = $?; agent('stop') if $box && $box->{databases} }
$box->await_memory;

is $box->regent('switch', '--yes')->exit_code, 0, 'a switch';
is_deeply holders, ["$second"], 'the vip hook gives the new primary the address';
$second->crash;
is $box->await_operation('failover')->{outcome}, 'done', 'a failover';
is_deeply holders, ["$first"], 'moves it';
is_deeply [map { $_->directory->child('tracked')->slurp } $first, $second], ["0\n", "1\n"],
    q{keepalived's file follows};
my @calls = map { "@$_" } $box->hook_calls;
like(
    (grep { /\Amysql/ } @calls)[-1],
    qr/REPLACE INTO mysql_servers .*\(10, '\Q${\ $first->ip}\E', ${\ $first->port}\); LOAD MYSQL SERVERS/,
    'ProxySQL is told'
);
ok scalar(grep { /\Aipmitool .*-H bmc .*power off/ } @calls), 'the host is powered off';
ok wait_until('the mail is sent',
    sub { $directory->child('mail')->slurp =~ /\ATo: dba\S+\nSubject: app: failover.*Verdict/s }),
    'the report is mailed';

$directory->child('logrotate')->spew($samples->child('logrotate')->slurp =~ s{/var/log/regent}{$directory}r);
run_or_die(program('logrotate'), '--force', '--state', "$directory/rotated", "$directory/logrotate");
is agent('stop'), 0, 'stopped';
ok -s "$directory/app.log.1.gz" && $directory->child('app.log')->slurp =~ /stopped/, 'the log goes on after a rotation';

my ($job) = $samples->child('cron')->slurp =~ /^(?:\S+ ){5}root (.*)/m;
$directory->child('client.cnf')->spew("[client]\nuser=root\nsocket=${\ $third->socket}\n");
is $box->command(
    '/bin/sh', '-c',
    ($job =~ s{/root/\.my\.cnf}{$directory/client.cnf --force}r),
    { env => { PATH => checkout . "/bin:$ENV{PATH}" } }
)->exit_code, 0, 'the cron job runs';
is_intact($box, primaries => [$first], replicas => [$third]);

done_testing;
