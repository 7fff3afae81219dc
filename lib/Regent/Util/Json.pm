package Regent::Util::Json;

use v5.26;
use warnings;
use experimental 'signatures';

# Regent keeps text as the bytes that configs and servers gave it. Stored and exchanged JSON carries those
# bytes unchanged; JSON for people and their programs is valid UTF-8.

use Cpanel::JSON::XS ();
use Encode           ();
use Exporter 'import';
use Regent::Util::Printable 'CONTROL';

our @EXPORT_OK = qw(to_json from_json public_json boolean);

my $COMPACT = Cpanel::JSON::XS->new->latin1->canonical->allow_nonref;
my $PRETTY  = Cpanel::JSON::XS->new->latin1->canonical->pretty->space_before(0)->indent_length(2);

sub to_json   ($data) { return $COMPACT->encode($data) }
sub from_json ($text) { return $COMPACT->decode($text) }
sub boolean   ($flag) { return $flag ? Cpanel::JSON::XS::true : Cpanel::JSON::XS::false }

sub public_json ($data, $compact = 0) {
    my $text = Encode::decode('UTF-8', ($compact ? $COMPACT : $PRETTY)->encode($data));

    # The encoder escapes only the controls below the space.
    $text =~ s/([^\x00-\x7e])(?<=${\ CONTROL})/sprintf '\u%04x', ord $1/ge;
    return Encode::encode('UTF-8', $text);
}

1;
